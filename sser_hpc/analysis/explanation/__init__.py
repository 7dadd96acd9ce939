"""Attribution of a trained network's predictions to its inputs."""
