"""The web page: the queue, contours over the CT, patients, monitoring and blinded studies."""
