import socket

import steps
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
steps.note(f"start on {socket.gethostname()}")
steps.hold()
dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
steps.note(f"total {int(total)} on {socket.gethostname()}")
# Without these, gloo's threads can abort a rank as it exits.
dist.barrier()
dist.destroy_process_group()
