"""The counters that a rank shares with its fork server."""

# A batch is two marks: its arrival, and its step's end.
# SET_UP_BYTES counts what is read into the page cache or copied into the scratch folder, which can take hours.
PHASE, EPOCH, MARKS, SAMPLES, WAITED_MICROSECONDS, SET_UP_BYTES, USES_RAY = range(7)
BATCH_BYTES, QUEUED_BATCHES, ASKED_FOR_DATA, ASKED_FOR_TRANSFORM = range(7, COUNTERS := 11)
