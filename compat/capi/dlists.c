/* The three kinds of descriptor list. The core reads their rows in place. */
#include "front.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

struct text_row {
    nx_desc desc;
    nx_text text;
};

static size_t step_of(const struct dlist *list)
{
    return list->has_texts ? sizeof(struct text_row) : sizeof(nx_desc);
}

static void *row_at(const struct dlist *list, size_t index)
{
    return (char *)list->rows.at + index * step_of(list);
}

static nx_text text_of(const nx_descs *descs, size_t row)
{
    nx_text text = ((const struct text_row *)descs->first)[row].text;
    return text.bytes ? text : (nx_text){"", 0};
}

nx_descs descs_of(const struct dlist *list)
{
    return (nx_descs){.memory = (nx_memory)list->memory,
                      .first = list->rows.at,
                      .count = list->rows.count,
                      .step = step_of(list),
                      .text_of = list->has_texts ? text_of : NULL};
}

static void free_texts(struct dlist *list, size_t first, size_t end)
{
    for (size_t i = first; list->has_texts && i < end; i++)
        free((void *)((struct text_row *)list->rows.at)[i].text.bytes);
}

static void release_rows(struct dlist *list)
{
    free_texts(list, 0, list->rows.count);
    free(list->rows.at);
}

static nixl_capi_status_t resize(struct dlist *list, size_t count)
{
    if (count > INT_MAX) /* NIXL's indices are ints */
        return out_of_memory();
    free_texts(list, count, list->rows.count);
    return array_resize(&list->rows, count, step_of(list)) ? NIXL_CAPI_SUCCESS : out_of_memory();
}

static nixl_capi_status_t remove_row(struct dlist *list, int index)
{
    if (index < 0 || (size_t)index >= list->rows.count) {
        nx_refuse(NX_ERR_INVALID_PARAM, "cannot remove a descriptor that the list does not have");
        return NIXL_CAPI_ERROR_BACKEND;
    }
    size_t next = (size_t)index + 1;
    free_texts(list, index, next);
    memmove(row_at(list, index), row_at(list, next), (list->rows.count - next) * step_of(list));
    list->rows.count--;
    return NIXL_CAPI_SUCCESS;
}

static nixl_capi_status_t add_text_row(struct dlist *list, nx_desc desc, const void *bytes,
                                       size_t size)
{
    nx_text text = {0};
    if (size && !text_assign(&text, bytes, size))
        return out_of_memory();
    struct text_row *row = array_append(&list->rows, sizeof *row);
    if (!row) {
        free((void *)text.bytes);
        return out_of_memory();
    }
    *row = (struct text_row){desc, text};
    return NIXL_CAPI_SUCCESS;
}

static nixl_capi_status_t print(const struct dlist *list)
{
    printf("DescList of mem type %d\n", (int)list->memory);
    for (size_t i = 0; i < list->rows.count; i++) {
        const nx_desc *desc = row_at(list, i);
        printf("  address %#" PRIx64 ", length %" PRIu64 ", device %" PRIu64 "\n", desc->address,
               desc->length, desc->device);
    }
    fflush(stdout);
    return NIXL_CAPI_SUCCESS;
}

/* ---- For transfers ---- */

nixl_capi_status_t nixl_capi_create_xfer_dlist(nixl_capi_mem_type_t mem_type,
                                               nixl_capi_xfer_dlist_t *dlist)
{
    REQUIRE(dlist);
    if (!(*dlist = malloc(sizeof **dlist)))
        return out_of_memory();
    (*dlist)->list = (struct dlist){.memory = mem_type};
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_destroy_xfer_dlist(nixl_capi_xfer_dlist_t dlist)
{
    REQUIRE(dlist);
    release_rows(&dlist->list);
    free(dlist);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_xfer_dlist_get_type(nixl_capi_xfer_dlist_t dlist,
                                                 nixl_capi_mem_type_t *mem_type)
{
    REQUIRE(dlist && mem_type);
    *mem_type = dlist->list.memory;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_xfer_dlist_desc_count(nixl_capi_xfer_dlist_t dlist, size_t *count)
{
    REQUIRE(dlist && count);
    *count = dlist->list.rows.count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_xfer_dlist_is_empty(nixl_capi_xfer_dlist_t dlist, bool *is_empty)
{
    REQUIRE(dlist && is_empty);
    *is_empty = dlist->list.rows.count == 0;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_xfer_dlist_rem_desc(nixl_capi_xfer_dlist_t dlist, int index)
{
    REQUIRE(dlist);
    return remove_row(&dlist->list, index);
}

nixl_capi_status_t nixl_capi_xfer_dlist_resize(nixl_capi_xfer_dlist_t dlist, size_t count)
{
    REQUIRE(dlist);
    return resize(&dlist->list, count);
}

nixl_capi_status_t nixl_capi_xfer_dlist_clear(nixl_capi_xfer_dlist_t dlist)
{
    REQUIRE(dlist);
    return resize(&dlist->list, 0);
}

nixl_capi_status_t nixl_capi_xfer_dlist_trim(nixl_capi_xfer_dlist_t dlist)
{
    REQUIRE(dlist);
    array_trim(&dlist->list.rows, step_of(&dlist->list));
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_xfer_dlist_print(nixl_capi_xfer_dlist_t dlist)
{
    REQUIRE(dlist);
    return print(&dlist->list);
}

nixl_capi_status_t nixl_capi_xfer_dlist_len(nixl_capi_xfer_dlist_t dlist, size_t *count)
{
    return nixl_capi_xfer_dlist_desc_count(dlist, count);
}

nixl_capi_status_t nixl_capi_xfer_dlist_add_desc(nixl_capi_xfer_dlist_t dlist, uintptr_t addr,
                                                 size_t len, uint64_t dev_id)
{
    REQUIRE(dlist);
    nx_desc *row = array_append(&dlist->list.rows, sizeof *row);
    if (!row)
        return out_of_memory();
    *row = (nx_desc){addr, len, dev_id};
    return NIXL_CAPI_SUCCESS;
}

/* ---- For registration ---- */

nixl_capi_status_t nixl_capi_create_reg_dlist(nixl_capi_mem_type_t mem_type,
                                              nixl_capi_reg_dlist_t *dlist)
{
    REQUIRE(dlist);
    if (!(*dlist = malloc(sizeof **dlist)))
        return out_of_memory();
    (*dlist)->list = (struct dlist){.memory = mem_type, .has_texts = true};
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_destroy_reg_dlist(nixl_capi_reg_dlist_t dlist)
{
    REQUIRE(dlist);
    release_rows(&dlist->list);
    free(dlist);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_reg_dlist_get_type(nixl_capi_reg_dlist_t dlist,
                                                nixl_capi_mem_type_t *mem_type)
{
    REQUIRE(dlist && mem_type);
    *mem_type = dlist->list.memory;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_reg_dlist_desc_count(nixl_capi_reg_dlist_t dlist, size_t *count)
{
    REQUIRE(dlist && count);
    *count = dlist->list.rows.count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_reg_dlist_is_empty(nixl_capi_reg_dlist_t dlist, bool *is_empty)
{
    REQUIRE(dlist && is_empty);
    *is_empty = dlist->list.rows.count == 0;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_reg_dlist_rem_desc(nixl_capi_reg_dlist_t dlist, int index)
{
    REQUIRE(dlist);
    return remove_row(&dlist->list, index);
}

nixl_capi_status_t nixl_capi_reg_dlist_resize(nixl_capi_reg_dlist_t dlist, size_t count)
{
    REQUIRE(dlist);
    return resize(&dlist->list, count);
}

nixl_capi_status_t nixl_capi_reg_dlist_clear(nixl_capi_reg_dlist_t dlist)
{
    REQUIRE(dlist);
    return resize(&dlist->list, 0);
}

nixl_capi_status_t nixl_capi_reg_dlist_trim(nixl_capi_reg_dlist_t dlist)
{
    REQUIRE(dlist);
    array_trim(&dlist->list.rows, step_of(&dlist->list));
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_reg_dlist_print(nixl_capi_reg_dlist_t dlist)
{
    REQUIRE(dlist);
    return print(&dlist->list);
}

nixl_capi_status_t nixl_capi_reg_dlist_add_desc(nixl_capi_reg_dlist_t dlist, uintptr_t addr,
                                                size_t len, uint64_t dev_id, const void *metadata,
                                                size_t metadata_len)
{
    REQUIRE(dlist);
    return add_text_row(&dlist->list, (nx_desc){addr, len, dev_id}, metadata,
                        metadata ? metadata_len : 0);
}

/* ---- For views of other agents' memory ---- */

nixl_capi_status_t nixl_capi_create_remote_dlist(nixl_capi_mem_type_t mem_type,
                                                 nixl_capi_remote_dlist_t *dlist)
{
    REQUIRE(dlist);
    if (!(*dlist = malloc(sizeof **dlist)))
        return out_of_memory();
    (*dlist)->list = (struct dlist){.memory = mem_type, .has_texts = true};
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_destroy_remote_dlist(nixl_capi_remote_dlist_t dlist)
{
    REQUIRE(dlist);
    release_rows(&dlist->list);
    free(dlist);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_remote_dlist_add_desc(nixl_capi_remote_dlist_t dlist, uintptr_t addr,
                                                   size_t len, uint64_t dev_id,
                                                   const char *remote_agent)
{
    REQUIRE(dlist);
    const char *owner = remote_agent ? remote_agent : NX_NULL_AGENT;
    return add_text_row(&dlist->list, (nx_desc){addr, len, dev_id}, owner, strlen(owner));
}
