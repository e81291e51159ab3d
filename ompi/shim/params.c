/* The engine's settings as the MCA parameters pml_intact_<name>. The engine parses the values. */
#include "shim.h"

#include <stdlib.h>

#include "opal/mca/base/mca_base_var.h"

/* Never freed: Open MPI writes to `value` as it deregisters, after the component has closed. */
static struct param {
    char *value;
    int index;
} *params;

int params_register(void)
{
    size_t count = intact_setting_count();
    if (params == NULL && (params = calloc(count, sizeof *params)) == NULL) {
        return OMPI_ERR_OUT_OF_RESOURCE;
    }
    for (size_t i = 0; i < count; i++) {
        params[i].value = (char *)intact_setting_default(i); /* registering copies it */
        params[i].index = mca_base_component_var_register(
            &mca_pml_intact_component.pmlm_version, intact_setting_name(i), intact_setting_help(i),
            MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_1, MCA_BASE_VAR_SCOPE_READONLY,
            &params[i].value);
        if (params[i].index < 0) {
            return params[i].index;
        }
    }
    return OMPI_SUCCESS;
}

static mca_base_var_source_t param_source(size_t index)
{
    mca_base_var_source_t source;
    if (mca_base_var_get_value(params[index].index, NULL, &source, NULL) != OPAL_SUCCESS) {
        stop_job("cannot read the MCA parameter pml_intact_%s", intact_setting_name(index));
    }
    return source;
}

/* Both arrays have one zeroed entry for each setting. */
void params_collect(const char **forced, const char **site)
{
    for (size_t i = 0; i < intact_setting_count(); i++) {
        mca_base_var_source_t source = param_source(i);
        /* Open MPI stores an empty value as NULL. */
        const char *value = params[i].value != NULL ? params[i].value : "";
        if (source == MCA_BASE_VAR_SOURCE_FILE) {
            site[i] = value;
        } else if (source != MCA_BASE_VAR_SOURCE_DEFAULT) {
            forced[i] = value;
        }
    }
}
