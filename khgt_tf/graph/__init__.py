"""The event table as a GraphTensor, and item relations."""
