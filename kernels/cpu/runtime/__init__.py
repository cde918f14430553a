"""What compiled code runs on: the launch loop, worker threads and memory."""
