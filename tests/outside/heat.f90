! Heat spreads over a periodic plate that is split among the ranks by rows. Fortran stores columns
! together, so each halo is a strided datatype. Rank 0 prints results to the last bit.
program heat
    use, intrinsic :: iso_fortran_env, only: int64, real64
    use mpi_f08
    implicit none

    integer, parameter :: rows = 24, columns = 3000, steps = 400, steps_per_report = 50
    real(real64), asynchronous :: plate(0:rows + 1, columns)
    type(MPI_Datatype) :: row_type
    type(MPI_Request) :: halos(4)
    integer :: rank, ranks, step, i

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    call MPI_Type_vector(columns, 1, rows + 2, MPI_DOUBLE_PRECISION, row_type)
    call MPI_Type_commit(row_type)
    call scatter_plate()
    call prepare_halos()

    do step = 1, steps
        call MPI_Startall(size(halos), halos)
        call MPI_Waitall(size(halos), halos, MPI_STATUSES_IGNORE)
        call diffuse()
        if (mod(step, steps_per_report) == 0) call report()
    end do
    call print_digest()

    do i = 1, size(halos)
        call MPI_Request_free(halos(i))
    end do
    call MPI_Type_free(row_type)
    call MPI_Finalize()

contains

    subroutine scatter_plate()
        real(real64), allocatable :: whole(:), part(:, :)
        integer :: cell

        allocate (whole(rows*columns*ranks), part(rows, columns))
        do cell = 1, size(whole)
            whole(cell) = merge(sin(real(cell, real64))**2, 0.0_real64, rank == 0)
        end do
        call MPI_Scatter(whole, size(part), MPI_DOUBLE_PRECISION, &
                         part, size(part), MPI_DOUBLE_PRECISION, 0, MPI_COMM_WORLD)
        plate(1:rows, :) = part
    end subroutine

    subroutine prepare_halos()
        integer, parameter :: upward = 1, downward = 2
        integer :: above, below

        above = modulo(rank - 1, ranks)
        below = modulo(rank + 1, ranks)
        call MPI_Recv_init(plate(0, 1), 1, row_type, above, downward, MPI_COMM_WORLD, halos(1))
        call MPI_Recv_init(plate(rows + 1, 1), 1, row_type, below, upward, MPI_COMM_WORLD, halos(2))
        call MPI_Send_init(plate(1, 1), 1, row_type, above, upward, MPI_COMM_WORLD, halos(3))
        call MPI_Send_init(plate(rows, 1), 1, row_type, below, downward, MPI_COMM_WORLD, halos(4))
    end subroutine

    subroutine diffuse()
        plate(1:rows, :) = (plate(1:rows, :) + plate(0:rows - 1, :) + plate(2:rows + 1, :) &
                            + cshift(plate(1:rows, :), 1, 2) + cshift(plate(1:rows, :), -1, 2))/5
    end subroutine

    subroutine report()
        real(real64) :: total, hottest(2)

        total = sum(plate(1:rows, :))
        hottest = [maxval(plate(1:rows, :)), real(rank, real64)]
        call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD)
        call MPI_Allreduce(MPI_IN_PLACE, hottest, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, &
                           MPI_COMM_WORLD)
        if (rank == 0) print '(a, i4, a, es24.16, a, es24.16, a, i0)', &
            'step', step, ' heat', total, ' peak', hottest(1), ' on rank ', nint(hottest(2))
    end subroutine

    ! Every bit of every cell counts towards the digest.
    subroutine print_digest()
        real(real64), allocatable :: whole(:), part(:, :)
        integer(int64) :: digest
        integer :: cell

        allocate (whole(rows*columns*ranks), part(rows, columns))
        part = plate(1:rows, :)
        call MPI_Gather(part, size(part), MPI_DOUBLE_PRECISION, &
                        whole, size(part), MPI_DOUBLE_PRECISION, 0, MPI_COMM_WORLD)
        if (rank /= 0) return
        digest = 0
        do cell = 1, size(whole)
            digest = ieor(ishftc(digest, 7), transfer(whole(cell), digest))
        end do
        print '(a, z16.16)', 'digest ', digest
    end subroutine

end program
