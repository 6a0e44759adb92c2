#!/bin/bash
# Ends this machine when it has no work. ECS would wait 15 minutes, and never ends a machine that has not joined it.
region=$1
idle_minutes=$2
join_minutes=$3
pull_minutes=45

# After a plain shutdown the group would start another machine, unless it already wants none.
leave_group() {
  command -v aws || dnf install -y awscli-2
  answer=$(aws autoscaling terminate-instance-in-auto-scaling-group --region "$region" \
    --instance-id "$(cat /var/lib/cloud/data/instance-id)" --should-decrement-desired-capacity 2>&1) && return
  echo "$answer"
  [[ $answer == *"min size"* ]]
}

unused=0 # minutes without a running container
idle=0   # minutes in the cluster without a task
refusals=0
while ((refusals < 10)); do
  sleep 60
  ((unused++, idle++))
  if [ -n "$(timeout 30 docker ps --quiet --filter label=com.amazonaws.ecs.task-arn --filter status=running)" ]; then
    unused=0 idle=0 refusals=0
  fi
  # The agent answers once it has joined. It also knows of a task whose image it is still pulling.
  if tasks=$(curl --silent --fail --max-time 20 localhost:51678/v1/tasks); then
    most_unused=$pull_minutes
    echo "$tasks" | grep -o '"KnownStatus": *"[A-Z_]*"' | grep -qv STOPPED && idle=0
  else
    most_unused=$join_minutes
    idle=0
  fi
  if ((idle > idle_minutes || unused >= most_unused)); then
    leave_group && break
    ((refusals++))
  fi
done
shutdown -h now
