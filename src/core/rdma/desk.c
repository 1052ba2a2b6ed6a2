/* The target's side: answers one inlet's ASKs in order, and tells it of revoked keys. */
#include "core/lane.h"
#include "core/rdma/driver.h"

struct rdma_desk {
    struct rdma_desk *prev, *next;
    struct lane *lane;
    struct rdma *rdma; /* NULL if the agent runs none */
    uint64_t asks[ASK_WINDOW], asked, answered;
    uint64_t revocations_told;
    /* The address is given only after this lull. So what an earlier endpoint of the peer's has left
     * in a software provider's buffers cannot overtake what the next one sends. */
    uint64_t lull;
};

/* NULL if it is gone, or lease-only. Nothing is ever asked of an empty one. */
static const struct region *region_for(const struct rdma_desk *desk, uint64_t key)
{
    const struct region *region = region_by_key(&desk->lane->agent->regions, key);
    bool is_hidden = region && (region->flags & TL_REGION_LEASE_ONLY) && !desk->lane->is_own;
    return region && region->size && !is_hidden ? region : NULL;
}

const char *rdma_desk_hear(struct rdma_desk **slot, struct lane *lane, const struct frame *frame)
{
    struct rdma_desk *desk = *slot;
    struct rdma *rdma = lane->agent->rdma.running;
    if (!desk) {
        if (!(desk = *slot = calloc(1, sizeof *desk)))
            return "there is no memory for its request";
        *desk = (struct rdma_desk){.lane = lane, .rdma = rdma};
        if (rdma) {
            desk->revocations_told = rdma->revocations;
            DL_APPEND(rdma->desks, desk);
        }
    }
    if (desk->asked - desk->answered == ASK_WINDOW)
        return "it asked for too many keys at once";
    desk->asks[desk->asked++ % ASK_WINDOW] = frame->value;
    const struct region *region = region_for(desk, frame->value);
    if (rdma && region) {
        pin_want(rdma, region);
    } else if (rdma && !frame->value) {
        desk->lull = rdma->lulls + 1;
        rdma->wants_lull = true;
        driver_wake(rdma);
    }
    return NULL;
}

static bool has_revocation(const struct rdma_desk *desk)
{
    return desk->rdma && desk->revocations_told != desk->rdma->revocations;
}

bool rdma_desk_has_frame(const struct rdma_desk *desk)
{
    if (has_revocation(desk))
        return true;
    if (desk->answered == desk->asked || !desk->rdma)
        return desk->answered < desk->asked;
    uint64_t key = desk->asks[desk->answered % ASK_WINDOW];
    const struct pin *pin = region_for(desk, key) ? pin_find(desk->rdma, key) : NULL;
    return key ? !pin || pin->state != PIN_WANTED : desk->rdma->lulls >= desk->lull;
}

static enum refusal decline(uint8_t **body, const char *reason)
{
    write_bytes(body, reason, strnlen(reason, MAX_REASON));
    return REFUSAL_UNMAPPED;
}

static enum refusal write_address(const struct rdma *rdma, uint8_t **body)
{
    write_u8(body, rdma->library);
    write_u8(body, rdma->nics.at->kind);
    write_bytes(body, rdma->backend.traits.address.bytes, rdma->backend.traits.address.size);
    return REFUSAL_NONE;
}

static enum refusal write_key(const struct rdma_desk *desk, uint64_t key, uint8_t **body)
{
    if (!region_for(desk, key))
        return REFUSAL_GONE;
    struct pin *pin = pin_find(desk->rdma, key);
    if (pin)
        pin->was_granted = true;
    if (!pin || pin->state != PIN_HELD)
        return decline(body, pin_failure(pin));
    write_u64(body, pin->memory.address);
    write_u64(body, pin->memory.size);
    write_u8(body, pin->memory.is_read_only);
    write_bytes(body, pin->packed, pin->packed_size);
    return REFUSAL_NONE;
}

static void send_revocation(struct rdma_desk *desk)
{
    const struct rdma *rdma = desk->rdma;
    struct frame frame = {FRAME_REVOKED};
    if (rdma->revocations - desk->revocations_told > RECENT_REVOCATIONS)
        desk->revocations_told = rdma->revocations;
    else
        frame.value = rdma->revoked[desk->revocations_told++ % RECENT_REVOCATIONS];
    lane_send(desk->lane, frame, NULL);
}

void rdma_desk_send(struct rdma_desk *desk)
{
    access_private(&desk->lane->out->access, NULL, 0);
    if (has_revocation(desk)) {
        send_revocation(desk);
        return;
    }
    uint64_t key = desk->asks[desk->answered++ % ASK_WINDOW];
    uint8_t *body = lane_body(desk->lane);
    char reasons[MAX_REASON + 1];
    if (!desk->rdma)
        rdma_explain(desk->lane->agent, reasons, sizeof reasons);
    enum refusal refusal = !desk->rdma ? decline(&body, reasons)
                           : key       ? write_key(desk, key, &body)
                                       : write_address(desk->rdma, &body);
    lane_send(desk->lane, (struct frame){FRAME_GRANT, .refusal = refusal, .value = key}, body);
}

void rdma_desk_close(struct rdma_desk *desk)
{
    if (desk && desk->rdma)
        DL_DELETE(desk->rdma->desks, desk);
    free(desk);
}

void desks_wake(struct rdma *rdma)
{
    struct rdma_desk *desk;
    DL_FOREACH (rdma->desks, desk) {
        if (rdma_desk_has_frame(desk))
            task_wake(&desk->lane->task);
    }
}
