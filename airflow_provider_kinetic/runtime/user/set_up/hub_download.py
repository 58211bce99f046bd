"""Downloads a data set from the Hugging Face Hub."""

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.hub import arguments


def save(uri: str, folder: str) -> None:
    """Download a data set into ``folder``, in the format that ``datasets.load_from_disk`` reads."""
    import datasets

    print(f"Fetching {uri}")
    try:
        data_set = datasets.load_dataset(**arguments(uri))
    except (FileNotFoundError, ValueError) as error:
        raise ConfigurationError(
            f"Data({uri!r}) cannot be loaded ({str(error).rstrip('.')}); correct it or, if the "
            "data set is private or gated, give the job an HF_TOKEN."
        ) from None
    data_set.save_to_disk(folder)
