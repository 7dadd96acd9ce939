"""FedEmoNet, trained with FedProx or FedAvg."""
