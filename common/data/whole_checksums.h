/* An index of version 1 has one checksum for each whole file, so such a file is read whole before any of it is used.
 * An empty file in the user's cache folder records that it was sound. The record is named after the file's inode, size
 * and times, so a file that was written to or copied is checked again, and the data's folder may be read-only. */
#pragma once

#include "common/data/listing.h"

/* This counts the files to check, or gives 0 if none needs it. They are numbered as in the listing, and the index's
 * offsets come last. */
int64_t lm_whole_checksum_count(const lm_listing *listing);

/* The identity is equal on two machines if they see the very same files, rather than a copy each. */
uint64_t lm_stored_files_identity(const lm_listing *listing);

/* This returns $XDG_CACHE_HOME/lmsuite/checked, or else the same folder under ~/.cache. */
lm_path lm_checked_files_folder(void);

/* This reads file `number` unless it has block checksums or a record. It sets *is_unrecorded if the record cannot be
 * written. */
LM_CHECKED lm_status lm_check_whole_checksum(bool *is_unrecorded, const lm_listing *listing, int64_t number,
                                             lm_error *err);
