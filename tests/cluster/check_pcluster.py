"""Prints what aws-parallelcluster finds wrong with each config named, as a line of JSON each.

Its pins clash with ours, so this runs in an environment of its own. AWS's API is a mock, and the
validators that would need its answers are left out.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from marshmallow import ValidationError
from pcluster.config.common import ValidatorSuppressor
from pcluster.schemas.cluster_schema import ClusterSchema
from pcluster.utils import yaml_load
from pcluster.validators.common import ValidatorContext

OFFLINE = {
    "ComputeResourceSizeValidator",
    "CustomSlurmSettingsValidator",
    "EfaMultiAzValidator",
    "EfaPlacementGroupValidator",
    "FsxPersistentOptionsValidator",
    "FsxStorageCapacityValidator",
    "FsxStorageTypeOptionsValidator",
    "NameValidator",
    "PlacementGroupCapacityTypeValidator",
    "SharedStorageMountDirValidator",
}


class AllButOffline(ValidatorSuppressor):
    def suppress_validator(self, validator):
        return validator.type not in OFFLINE


def problems(text):
    try:
        cluster = ClusterSchema(cluster_name="myelin").load(yaml_load(text))
    except ValidationError as error:
        return [str(error)]
    return [failure.message for failure in cluster.validate([AllButOffline()], ValidatorContext())]


with mock.patch("pcluster.aws.aws_api.AWSApi.instance") as api:
    ec2, answer = api.return_value.ec2, ("trn2.48xlarge", "capacity-block")
    ec2.get_instance_type_and_reservation_type_from_capacity_reservation.return_value = answer
    for name in sys.argv[1:]:
        print(json.dumps(problems(Path(name).read_text())))
