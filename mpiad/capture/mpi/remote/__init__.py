"""Windows and files: memory in which one rank leaves data for another without a message.

The real calls run as they are, and each rank logs its reads and writes (`accesses`): those of
one-sided calls (`windows`), its own loads and stores in a window (`replicas`), and MPI-IO
(`files`). Once the function has returned, the ranks work out which access came before which
(`ordering`), and from that which writes each read has seen (`sources`). Every such pair becomes an
ordinary message, which is sent where the write is on one tape and received where the read is on the
other (`delivery`). So no primitive, adjoint or executor knows of windows or files.
"""
