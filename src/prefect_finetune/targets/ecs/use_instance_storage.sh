#!/bin/bash
# Has containers write to the instance storage, where that is larger than the disk.
set -e
disk_gib=$1

# The arguments become the list of devices.
set --
bytes=0
while read -r name size model; do
  if [[ $model == *"Instance Storage"* ]]; then
    set -- "$@" "$name"
    bytes=$((bytes + size))
  fi
done < <(lsblk --bytes --nodeps --noheadings --paths --output NAME,SIZE,MODEL)
((bytes / 2 ** 30 >= disk_gib)) || exit 0

device=$1
if (($# > 1)); then
  device=/dev/md0
  command -v mdadm || dnf install -y mdadm
  mdadm --create "$device" --run --level=0 --raid-devices="$#" "$@"
fi
mkfs.xfs -f -K "$device"
mount -o noatime "$device" /mnt

# The agent is part of Docker, so stopping Docker cancels its start. It starts after this script, hence --no-block.
trap 'systemctl start --no-block docker.socket docker ecs' EXIT
systemctl stop docker.socket docker
cp -a /var/lib/docker/. /mnt
mount --bind /mnt /var/lib/docker
