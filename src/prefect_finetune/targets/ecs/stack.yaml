# `prefect-finetune aws up` deploys this, after repeating each resource whose name ends in EachZone for
# every zone, and each one that ends in EachOffer for every instance type, on demand and as spot. It also
# replaces the names of the machine's scripts with their text.
AWSTemplateFormatVersion: "2010-09-09"
Description: prefect-finetune - GPU machines on ECS that scale from zero, and a store.

Parameters:
  MachineImage:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Default: /aws/service/ecs/optimized-ami/amazon-linux-2023/gpu/recommended/image_id
  BucketName:
    Type: String
  CreateBucket:
    Type: String
    AllowedValues: ["true", "false"]
    Description: false if the bucket was kept from an earlier stack.
  DiskGib:
    Type: Number
    MinValue: 50
  IdleMinutes:
    Type: Number
    MinValue: 1
  JoinMinutes:
    Type: Number
    Description: A machine that has not joined the cluster by then ends itself.
  ServiceImage:
    Type: String
    Description: The image of the coordinator and worker service. Empty for no service.
  PrefectApiUrl:
    Type: String

Conditions:
  MakesBucket: {Fn::Equals: [{Ref: CreateBucket}, "true"]}
  HasService: {Fn::Not: [{Fn::Equals: [{Ref: ServiceImage}, ""]}]}

Resources:
  # Machines have public addresses, because a NAT gateway is billed while nothing runs. Nothing may come in.
  Network:
    Type: AWS::EC2::VPC
    Properties: {CidrBlock: 10.77.0.0/16, EnableDnsHostnames: true, EnableDnsSupport: true}
  Gateway:
    Type: AWS::EC2::InternetGateway
  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: {VpcId: {Ref: Network}, InternetGatewayId: {Ref: Gateway}}
  Routes:
    Type: AWS::EC2::RouteTable
    Properties: {VpcId: {Ref: Network}}
  RouteOut:
    Type: AWS::EC2::Route
    DependsOn: GatewayAttachment
    Properties: {RouteTableId: {Ref: Routes}, DestinationCidrBlock: 0.0.0.0/0, GatewayId: {Ref: Gateway}}
  # It is free, and the only way out for the tasks of a job that has a security group of its own.
  RouteToS3:
    Type: AWS::EC2::VPCEndpoint
    Properties:
      VpcId: {Ref: Network}
      ServiceName: {Fn::Sub: "com.amazonaws.${AWS::Region}.s3"}
      RouteTableIds: [{Ref: Routes}]
  SubnetEachZone:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: {Ref: Network}
      AvailabilityZone: {Fn::Sub: "${AWS::Region}a"}
      CidrBlock: 10.77.0.0/24
      MapPublicIpOnLaunch: true
  RoutingEachZone:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: {Ref: SubnetEachZone}, RouteTableId: {Ref: Routes}}
  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties: {GroupDescription: No inbound traffic., VpcId: {Ref: Network}}
  # It has no rule. Changing its description would replace it, under the machines that use it.
  Peers:
    Type: AWS::EC2::SecurityGroup
    Properties: {GroupDescription: Inbound traffic from the GPU machines of this stack only., VpcId: {Ref: Network}}

  Bucket:
    Type: AWS::S3::Bucket
    Condition: MakesBucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: {Ref: BucketName}
      BucketEncryption:
        ServerSideEncryptionConfiguration: [{ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}}]
      PublicAccessBlockConfiguration:
        {BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true}
      LifecycleConfiguration:
        Rules: [{Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 2}}]
  Repository:
    Type: AWS::ECR::Repository
    Properties:
      RepositoryName: {Ref: AWS::StackName}
      EmptyOnDelete: true
      LifecyclePolicy:
        LifecyclePolicyText: >-
          {"rules": [{"rulePriority": 1, "action": {"type": "expire"},
          "selection": {"tagStatus": "any", "countType": "imageCountMoreThan", "countNumber": 5}}]}
  Logs:
    Type: AWS::Logs::LogGroup
    Properties: {LogGroupName: {Ref: AWS::StackName}, RetentionInDays: 30}

  Cluster:
    Type: AWS::ECS::Cluster
    Properties: {ClusterName: {Ref: AWS::StackName}}
  Machine:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: {Ref: MachineImage}
        IamInstanceProfile: {Arn: {Fn::GetAtt: [MachineProfile, Arn]}}
        SecurityGroupIds: [{Fn::GetAtt: [Peers, GroupId]}]
        # One hop keeps containers from borrowing the machine's role.
        MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 1}
        BlockDeviceMappings:
          - DeviceName: /dev/xvda
            Ebs: {VolumeSize: {Ref: DiskGib}, VolumeType: gp3, Throughput: 500, Encrypted: true, DeleteOnTermination: true}
        UserData:
          Fn::Base64:
            Fn::Sub:
              - |
                #!/bin/bash
                cat >> /etc/ecs/ecs.config <<'END'
                ECS_CLUSTER=${Cluster}
                ECS_ENABLE_GPU_SUPPORT=true
                ECS_ENABLE_SPOT_INSTANCE_DRAINING=true
                ECS_ENABLE_AWSLOGS_EXECUTIONROLE_OVERRIDE=true
                ECS_AWSVPC_BLOCK_IMDS=true
                END
                cat > /usr/local/bin/end-when-idle <<'END'
                ${EndWhenIdle}
                END
                cat > /etc/systemd/system/end-when-idle.service <<'END'
                [Service]
                ExecStart=/bin/bash /usr/local/bin/end-when-idle ${AWS::Region} ${IdleMinutes} ${JoinMinutes}
                Restart=on-failure
                [Install]
                WantedBy=multi-user.target
                END
                systemctl enable --now --no-block end-when-idle
                cat > /usr/local/bin/use-instance-storage <<'END'
                ${UseInstanceStorage}
                END
                bash /usr/local/bin/use-instance-storage ${DiskGib}
              - {EndWhenIdle: end_when_idle.sh, UseInstanceStorage: use_instance_storage.sh}
  GroupEachOffer:
    Type: AWS::AutoScaling::AutoScalingGroup
    DependsOn: [RouteOut, RoutingEachZone]
    Properties:
      MinSize: "0"
      MaxSize: "1"
      NewInstancesProtectedFromScaleIn: true
      VPCZoneIdentifier: [{Ref: SubnetEachZone}]
      MixedInstancesPolicy:
        InstancesDistribution: {OnDemandPercentageAboveBaseCapacity: 100, SpotAllocationStrategy: price-capacity-optimized}
        LaunchTemplate:
          LaunchTemplateSpecification:
            {LaunchTemplateId: {Ref: Machine}, Version: {Fn::GetAtt: [Machine, LatestVersionNumber]}}
          Overrides: [{InstanceType: g5.xlarge}]
      Tags:
        - {Key: Name, Value: {Ref: AWS::StackName}, PropagateAtLaunch: true}
        - {Key: prefect-finetune, Value: {Ref: AWS::StackName}, PropagateAtLaunch: true}
        - {Key: AmazonECSManaged, Value: "true", PropagateAtLaunch: true}
  ProviderEachOffer:
    Type: AWS::ECS::CapacityProvider
    Properties:
      Name: {Fn::Sub: "${AWS::StackName}-g5-xlarge"}
      AutoScalingGroupProvider:
        AutoScalingGroupArn: {Ref: GroupEachOffer}
        ManagedScaling: {Status: ENABLED, TargetCapacity: 100, MinimumScalingStepSize: 1, MaximumScalingStepSize: 1}
        ManagedTerminationProtection: ENABLED
        # Draining stops no standalone task, and only delays the end of a machine.
        ManagedDraining: DISABLED
  Providers:
    Type: AWS::ECS::ClusterCapacityProviderAssociations
    Properties:
      Cluster: {Ref: Cluster}
      CapacityProviders: [{Ref: ProviderEachOffer}]
      DefaultCapacityProviderStrategy: []

  # The Prefect worker learns from these events that a container has crashed.
  Events:
    Type: AWS::SQS::Queue
    Properties: {QueueName: {Ref: AWS::StackName}, MessageRetentionPeriod: 3600, SqsManagedSseEnabled: true}
  EventRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ecs]
        detail-type: [ECS Task State Change]
        detail: {clusterArn: [{Fn::GetAtt: [Cluster, Arn]}]}
      Targets: [{Id: queue, Arn: {Fn::GetAtt: [Events, Arn]}}]
  EventsPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [{Ref: Events}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: {Fn::GetAtt: [Events, Arn]}
            Condition: {ArnEquals: {aws:SourceArn: {Fn::GetAtt: [EventRule, Arn]}}}

  MachineRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns:
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonEC2ContainerServiceforEC2Role
      Policies:
        - PolicyName: end-when-idle
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["autoscaling:TerminateInstanceInAutoScalingGroup"]
                Resource: "*"
                Condition: {StringEquals: {autoscaling:ResourceTag/prefect-finetune: {Ref: AWS::StackName}}}
  MachineProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [{Ref: MachineRole}]}
  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
            Condition: {StringEquals: {aws:SourceAccount: {Ref: AWS::AccountId}}}
      Policies:
        - PolicyName: start-containers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: ["ecr:GetAuthorizationToken"], Resource: "*"}
              - Effect: Allow
                Action: ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
                Resource: {Fn::GetAtt: [Repository, Arn]}
              - Effect: Allow
                Action: ["logs:CreateLogGroup", "logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: {Fn::GetAtt: [Logs, Arn]}
              - Effect: Allow
                Action: ["ssm:GetParameters"]
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${AWS::StackName}/*"}
  StorePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Use the store.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:ListBucketMultipartUploads"]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${BucketName}"}
          - Effect: Allow
            Action:
              ["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:GetObject", "s3:ListMultipartUploadParts", "s3:PutObject"]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${BucketName}/*"}
  JobRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
            Condition: {StringEquals: {aws:SourceAccount: {Ref: AWS::AccountId}}}
      ManagedPolicyArns: [{Ref: StorePolicy}]
  CoordinatorPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Plan, start, watch and stop jobs. With the store's policy, all that a coordinator and worker need.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - autoscaling:DescribeScalingActivities
              - ec2:DescribeInstanceTypes
              - ec2:DescribeInstances
              - ec2:DescribeSpotPriceHistory
              - ec2:DescribeSubnets
              - ec2:DescribeVpcs
              - ecs:DescribeCapacityProviders
              - ecs:DescribeTaskDefinition
              - ecs:RegisterTaskDefinition
              - pricing:GetProducts
              - servicequotas:GetServiceQuota
            Resource: "*"
          - Effect: Allow
            Action: ["ecs:DescribeClusters", "ecs:ListContainerInstances"]
            Resource: {Fn::GetAtt: [Cluster, Arn]}
          - Effect: Allow
            Action: ["ecs:DescribeContainerInstances", "ecs:DescribeTasks", "ecs:ListTasks", "ecs:StopTask"]
            Resource: "*"
            Condition: {ArnEquals: {ecs:cluster: {Fn::GetAtt: [Cluster, Arn]}}}
          - Effect: Allow
            Action: ["ecs:RunTask"]
            Resource:
              - Fn::Sub: arn:${AWS::Partition}:ecs:${AWS::Region}:${AWS::AccountId}:task-definition/${AWS::StackName}:*
              - Fn::Sub: arn:${AWS::Partition}:ecs:${AWS::Region}:${AWS::AccountId}:task-definition/${AWS::StackName}-nodes:*
            Condition: {ArnEquals: {ecs:cluster: {Fn::GetAtt: [Cluster, Arn]}}}
          - Effect: Allow
            Action: ["ecs:TagResource"]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ecs:${AWS::Region}:${AWS::AccountId}:task/${AWS::StackName}/*"}
          - Effect: Allow
            Action: ["iam:PassRole"]
            Resource: [{Fn::GetAtt: [JobRole, Arn]}, {Fn::GetAtt: [ExecutionRole, Arn]}]
            Condition: {StringEquals: {iam:PassedToService: ecs-tasks.amazonaws.com}}
          - Effect: Allow
            Action: ["ec2:CreateSecurityGroup"]
            Resource:
              - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:vpc/${Network}
              - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/*
          - Effect: Allow
            Action: ["ec2:AuthorizeSecurityGroupIngress", "ec2:DeleteSecurityGroup"]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/*"}
            Condition:
              ArnEquals: {ec2:Vpc: {Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:vpc/${Network}"}}
              # Not the stack's own groups.
              "Null": {"aws:ResourceTag/aws:cloudformation:stack-name": "true"}
          - {Effect: Allow, Action: ["ecr:DescribeImages"], Resource: {Fn::GetAtt: [Repository, Arn]}}
          - {Effect: Allow, Action: ["logs:GetLogEvents"], Resource: {Fn::GetAtt: [Logs, Arn]}}
          - Effect: Allow
            Action: ["sqs:ChangeMessageVisibility", "sqs:DeleteMessage", "sqs:GetQueueUrl", "sqs:ReceiveMessage"]
            Resource: {Fn::GetAtt: [Events, Arn]}

  ServiceRole:
    Type: AWS::IAM::Role
    Condition: HasService
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
            Condition: {StringEquals: {aws:SourceAccount: {Ref: AWS::AccountId}}}
      ManagedPolicyArns: [{Ref: StorePolicy}, {Ref: CoordinatorPolicy}]
  ServiceTask:
    Type: AWS::ECS::TaskDefinition
    Condition: HasService
    Properties:
      Family: {Fn::Sub: "${AWS::StackName}-service"}
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      Cpu: "1024"
      Memory: "4096"
      EphemeralStorage: {SizeInGiB: 60}
      ExecutionRoleArn: {Fn::GetAtt: [ExecutionRole, Arn]}
      TaskRoleArn: {Fn::GetAtt: [ServiceRole, Arn]}
      ContainerDefinitions:
        - Name: coordinator
          Image: {Ref: ServiceImage}
          Command: [prefect-finetune, up]
          Environment: [{Name: PREFECT_API_URL, Value: {Ref: PrefectApiUrl}}]
          LinuxParameters: {InitProcessEnabled: true}
          StopTimeout: 60
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: {Ref: Logs}, awslogs-region: {Ref: AWS::Region}, awslogs-stream-prefix: service}
  Service:
    Type: AWS::ECS::Service
    Condition: HasService
    DependsOn: [RouteOut, RoutingEachZone]
    Properties:
      Cluster: {Ref: Cluster}
      TaskDefinition: {Ref: ServiceTask}
      LaunchType: FARGATE
      DesiredCount: 1
      DeploymentConfiguration: {DeploymentCircuitBreaker: {Enable: true, Rollback: true}}
      NetworkConfiguration:
        AwsvpcConfiguration:
          AssignPublicIp: ENABLED
          SecurityGroups: [{Fn::GetAtt: [Firewall, GroupId]}]
          Subnets: [{Ref: SubnetEachZone}]

Outputs:
  Network: {Value: {Ref: Network}}
  Repository: {Value: {Fn::GetAtt: [Repository, RepositoryUri]}}
  JobRole: {Value: {Fn::GetAtt: [JobRole, Arn]}}
  ExecutionRole: {Value: {Fn::GetAtt: [ExecutionRole, Arn]}}
  StorePolicy: {Value: {Ref: StorePolicy}}
  CoordinatorPolicy: {Value: {Ref: CoordinatorPolicy}}
