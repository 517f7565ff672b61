"""`make soak`: many recorders, a real broker, a shipper and a worker, watched for half an hour."""
