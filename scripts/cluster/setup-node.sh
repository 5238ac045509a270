#!/bin/bash
# ParallelCluster's OnNodeConfigured action, run as root on every node of pcluster.yaml.
# ParallelCluster's image already has the EFA driver and the Lustre client.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
source /etc/os-release
source /etc/parallelcluster/cfnconfig

apt_get() { apt-get --yes --option DPkg::Lock::Timeout=600 "$@"; }

repository=https://apt.repos.neuron.amazonaws.com
keyring=/usr/share/keyrings/neuron.gpg
curl --fail --silent --show-error --retry 5 "$repository/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB" |
    gpg --batch --yes --dearmor --output "$keyring"
echo "deb [signed-by=$keyring] $repository $VERSION_CODENAME main" >/etc/apt/sources.list.d/neuron.list
apt_get update

# Neuron SDK 2.33. Pinned, so that a node that joins next week matches the others. Nodes with no
# device get the runtime too: the shared environment loads it when it imports torch.
apt_get install python3-venv libpython3-dev \
    'aws-neuronx-runtime-lib=2.35.*' 'aws-neuronx-collectives=2.35.*' 'aws-neuronx-tools=2.33.*'

if [[ $(</sys/devices/virtual/dmi/id/product_name) == trn* ]]; then
    apt_get install "linux-headers-$(uname -r)" 'aws-neuronx-dkms=2.31.*'
    modprobe neuron
    # Bounds the memory that unwritten checkpoint data can take.
    lctl set_param 'osc.*.max_dirty_mb=64'
fi

# Jobs inherit these from the shell that submits them.
cat >/etc/profile.d/myelin.sh <<'PROFILE'
export PATH=/opt/aws/neuron/bin:/opt/amazon/efa/bin:$PATH
export MYELIN_CACHE=/fsx/cache/myelin
export HF_HUB_CACHE=/fsx/cache/huggingface
PROFILE

if [[ $cfn_node_type == HeadNode ]]; then
    chown ubuntu: /fsx
fi
