//! Internal to Intact, with no stable API: the engine behind the Open MPI component.
