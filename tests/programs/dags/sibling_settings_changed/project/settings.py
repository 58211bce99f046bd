BATCH = 128
OPTIMIZER = {"name": "sgd", "rate": 0.1}
