# Four trn2.48xlarge with EFA and FSx for Lustre. Change the values marked EDIT.
Region: us-east-2 # EDIT: your capacity's Region
Image:
  Os: ubuntu2404 # has Python 3.12, which TorchNeuron needs
HeadNode:
  InstanceType: m6i.4xlarge
  Networking:
    SubnetId: subnet-00000000000000001 # EDIT: a public subnet
  Ssh:
    KeyName: my-key # EDIT
  LocalStorage:
    RootVolume:
      Size: 200
  CustomActions: &setup
    OnNodeConfigured:
      Script: s3://my-bucket/setup-node.sh # EDIT
  Iam: &bucket
    S3Access:
      - BucketName: my-bucket # EDIT: holds setup-node.sh and the checkpoint mirror
        EnableWriteAccess: true
Scheduling:
  Scheduler: slurm
  SlurmSettings:
    ScaledownIdletime: 30 # minutes; a requeued job finds its nodes still there
    CustomSlurmSettings:
      - KillWait: 300 # seconds to save after scancel or preemption; the default is 30
  SlurmQueues:
    - Name: trn2 # the first queue is the default partition
      # Without a Capacity Block: drop CapacityType and CapacityReservationTarget, set MinCount
      # to 0, and enable the placement group.
      CapacityType: CAPACITY_BLOCK
      CapacityReservationTarget:
        CapacityReservationId: cr-00000000000000001 # EDIT
      ComputeResources:
        - Name: trn2
          InstanceType: trn2.48xlarge
          MinCount: 4 # EDIT: both counts are the size of the block
          MaxCount: 4
          Efa:
            Enabled: true
      Networking:
        SubnetIds: &private
          - subnet-00000000000000002 # EDIT: private, behind a NAT gateway, in the block's zone
        PlacementGroup:
          Enabled: false # a Capacity Block is placed already
      ComputeSettings: &disk
        LocalStorage:
          RootVolume:
            Size: 200
      CustomActions: *setup
      Iam: *bucket
    - Name: cpu # for tokenizing; costs nothing while idle
      ComputeResources:
        - Name: cpu
          InstanceType: c6i.32xlarge
          MinCount: 0
          MaxCount: 8
      Networking:
        SubnetIds: *private
      ComputeSettings: *disk
      CustomActions: *setup
      Iam: *bucket
SharedStorage:
  - Name: fsx
    StorageType: FsxLustre
    MountDir: /fsx
    FsxLustreSettings:
      DeploymentType: PERSISTENT_2 # a scratch file system loses files when a server fails
      StorageCapacity: 4800 # GiB
      PerUnitStorageThroughput: 500 # MB/s for each TiB
      DeletionPolicy: Retain # deleting the cluster keeps the checkpoints, and their cost
