"""Turn a task's sandbox config into a stack, on any machine and with no VM.

Real Compose runs the result in the guest. The host reads only as much as it needs to choose images, files
and a size, and to refuse what cannot work.
"""
