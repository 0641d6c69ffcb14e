"""Read one scan and its masks by the route that every command takes."""

from catch_mri.inputs.person import pair_masks, read_person


def read_subject(scan, masks, options):
    masks = masks if isinstance(masks, list) else [masks]
    return read_person([scan], pair_masks(masks, []), options).subjects[0]
