/* What differs between releases and builds of Open MPI. A new series starts here. */
#ifndef INTACT_COMPAT_H
#define INTACT_COMPAT_H

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "opal/datatype/opal_convertor.h"

#if OMPI_MAJOR_VERSION == 4 && OMPI_MINOR_VERSION == 1

#include "opal/mca/pmix/pmix.h"

#define PML_INTERFACE_VERSION MCA_PML_BASE_VERSION_2_0_0
#define MODEX_EVERYWHERE OPAL_PMIX_GLOBAL
#define CONVERTOR_ON_DEVICE (CONVERTOR_CUDA | CONVERTOR_CUDA_UNIFIED)

/* Otherwise only a convertor can tell whether a buffer is host memory in the peer's format. */
#define ALL_BUFFERS_ARE_PLAIN (!OPAL_CUDA_SUPPORT && !OPAL_ENABLE_HETEROGENEOUS_SUPPORT)

static inline uint32_t comm_context(const ompi_communicator_t *comm)
{
    return comm->c_contextid;
}

#else
#error "Intact supports Open MPI 4.1, and these headers are of another series"
#endif

#endif
