import limits

STEPS = 800 // limits.BATCH
