/* A one-sided component that moves nothing. It wins every window, and hands it to a real component
 * once it has seen whether that one sends through the PML.
 *
 * It joins Open MPI's list from here rather than from a file, so that no value of the `osc`
 * parameter can leave it out. */
#include "shim.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "ompi/mca/osc/base/base.h"
#include "ompi/mca/osc/osc.h"

#define CHECKED_OSC "pt2pt"

static bool route_windows; /* one_sided=checked */

static bool is_named(const ompi_osc_base_component_t *component, const char *name)
{
    return strcmp(component->osc_version.mca_component_name, name) == 0;
}

static int gate_init(bool progress_threads, bool mpi_threads)
{
    (void)progress_threads;
    (void)mpi_threads;
    return OMPI_SUCCESS;
}

static int gate_finalize(void)
{
    return OMPI_SUCCESS;
}

static int gate_query(ompi_win_t *win, void **base, size_t size, int unit,
                      ompi_communicator_t *comm, opal_info_t *info, int flavor)
{
    (void)win, (void)base, (void)size, (void)unit, (void)comm, (void)info, (void)flavor;
    return INT_MAX;
}

/* Open MPI's own choice, or the checked component if that is asked for. NULL if none is willing. */
static const ompi_osc_base_component_t *choose_osc(ompi_win_t *win, void **base, size_t size,
                                                   int unit, ompi_communicator_t *comm,
                                                   opal_info_t *info, int flavor)
{
    const ompi_osc_base_component_t *best = NULL;
    int best_priority = -1;
    mca_base_component_list_item_t *item;
    OPAL_LIST_FOREACH(item, &ompi_osc_base_framework.framework_components,
                      mca_base_component_list_item_t) {
        const ompi_osc_base_component_t *component = (const void *)item->cli_component;
        /* Both of these would hand the window back. */
        if (is_named(component, "intact") || is_named(component, "monitoring")) {
            continue;
        }
        int priority = component->osc_query(win, base, size, unit, comm, info, flavor);
        if (priority >= 0 && route_windows && is_named(component, CHECKED_OSC)) {
            return component;
        }
        if (priority > best_priority) {
            best = component;
            best_priority = priority;
        }
    }
    return best;
}

static int gate_select(ompi_win_t *win, void **base, size_t size, int unit,
                       ompi_communicator_t *comm, opal_info_t *info, int flavor, int *model)
{
    const ompi_osc_base_component_t *chosen = choose_osc(win, base, size, unit, comm, info, flavor);
    if (chosen == NULL) {
        return OMPI_ERR_NOT_SUPPORTED;
    }
    bool shared = flavor == MPI_WIN_FLAVOR_SHARED;
    if (is_named(chosen, CHECKED_OSC)) {
        if (route_windows && threaded) {
            report("INTACT_ONE_SIDED=checked cannot make a window under MPI_THREAD_MULTIPLE, which "
                   "Open MPI's osc/" CHECKED_OSC " does not support");
            return MPI_ERR_WIN;
        }
    } else if (ompi_comm_size(comm) > 1) {
        if (strict) {
            report("INTACT_STRICT refuses a %s window, because osc/%s goes around the checks",
                   shared ? "shared-memory" : "one-sided", chosen->osc_version.mca_component_name);
            return MPI_ERR_WIN;
        }
        coverage_note(shared ? UNCHECKED_SHARED_WINDOW : UNCHECKED_WINDOW);
    }
    return chosen->osc_select(win, base, size, unit, comm, info, flavor, model);
}

static ompi_osc_base_component_t gate = {
    .osc_version = {OMPI_OSC_BASE_VERSION_3_0_0, .mca_component_name = "intact"},
    .osc_init = gate_init,
    .osc_query = gate_query,
    .osc_select = gate_select,
    .osc_finalize = gate_finalize,
};

/* The framework is open but unused. Opening it again is the one way to load a component that the
 * `osc` parameter left out, as Debian's does. Shared windows still need `sm`. */
static void load_checked_osc(void)
{
    const char *variable = "OMPI_MCA_osc";
    if (OMPI_MAJOR_VERSION >= 5) {
        stop_job("INTACT_ONE_SIDED=checked needs osc/" CHECKED_OSC ", which Open MPI 5 removed");
    }
    char *users_choice = getenv(variable);
    if (users_choice != NULL && (users_choice = strdup(users_choice)) == NULL) {
        stop_job("cannot start: out of memory");
    }
    if (mca_base_framework_close(&ompi_osc_base_framework) != OPAL_SUCCESS ||
        setenv(variable, CHECKED_OSC ",sm", 1) != 0 ||
        mca_base_framework_open(&ompi_osc_base_framework, 0) != OPAL_SUCCESS) {
        stop_job("INTACT_ONE_SIDED=checked needs osc/" CHECKED_OSC " and osc/sm, which this "
                 "Open MPI cannot load");
    }
    if (users_choice != NULL) {
        setenv(variable, users_choice, 1);
    } else {
        unsetenv(variable);
    }
    free(users_choice);
}

/* Open MPI starts, ends and frees the entry along with its own. */
void windows_start(void)
{
    route_windows = intact_checks_one_sided(engine);
    if (route_windows) {
        load_checked_osc();
    }
    mca_base_component_list_item_t *item = OBJ_NEW(mca_base_component_list_item_t);
    if (item == NULL) {
        stop_job("cannot start: out of memory");
    }
    item->cli_component = &gate.osc_version;
    opal_list_append(&ompi_osc_base_framework.framework_components, &item->super);
}
