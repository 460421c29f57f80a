AWSTemplateFormatVersion: "2010-09-09"
Description: What shardmill needs beside an EKS cluster - a bucket, a role for it, and GPU nodes that scale to zero.

Parameters:
  ClusterName:
    Type: String
    Description: An EKS cluster that has the Pod Identity Agent add-on.
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: Where GPU nodes start. They must reach S3, the image's registry and the model's hub.
  Namespace:
    Type: String
    Default: shardmill
  ServiceAccount:
    Type: String
    Default: shardmill-job
    Description: The service account of flow runs.
  SourceArns:
    Type: CommaDelimitedList
    Default: ""
    Description: Other buckets that runs may read. Give each one's ARN, and the same followed by /*.
  GpuInstanceType:
    Type: String
    Default: g6.2xlarge
  GpuCapacityType:
    Type: String
    Default: ON_DEMAND
    AllowedValues: [ON_DEMAND, SPOT]
  MaxGpuNodes:
    Type: Number
    Default: 4
    MinValue: 1
  GpuDiskGiB:
    Type: Number
    Default: 200
    MinValue: 50
    Description: Holds the image, the model and a copy of the features.

Conditions:
  HasSources: !Not [!Equals [!Join ["", !Ref SourceArns], ""]]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          # A killed run leaves parts of uploads, which are billed but never listed.
          - Id: abort-unfinished-uploads
            Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 2}

  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OnlyOverTls
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition:
              Bool: {"aws:SecureTransport": "false"}

  JobRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: pods.eks.amazonaws.com}
            Action: [sts:AssumeRole, sts:TagSession]
            Condition:
              StringEquals:
                aws:RequestTag/eks-cluster-name: !Ref ClusterName
                aws:RequestTag/kubernetes-namespace: !Ref Namespace
                aws:RequestTag/kubernetes-service-account: !Ref ServiceAccount
      Policies:
        - PolicyName: store
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:ListBucket, s3:GetBucketLocation]
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource: !Sub "${Bucket.Arn}/*"
              - !If
                - HasSources
                - Effect: Allow
                  Action: [s3:ListBucket, s3:GetBucketLocation, s3:GetObject]
                  Resource: !Ref SourceArns
                - !Ref AWS::NoValue

  JobIdentity:
    Type: AWS::EKS::PodIdentityAssociation
    Properties:
      ClusterName: !Ref ClusterName
      Namespace: !Ref Namespace
      ServiceAccount: !Ref ServiceAccount
      RoleArn: !GetAtt JobRole.Arn

  GpuNodeRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ec2.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/AmazonEKSWorkerNodePolicy
        - !Sub arn:${AWS::Partition}:iam::aws:policy/AmazonEKS_CNI_Policy
        - !Sub arn:${AWS::Partition}:iam::aws:policy/AmazonEC2ContainerRegistryPullOnly

  GpuLaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        BlockDeviceMappings:
          - DeviceName: /dev/xvda
            Ebs: {VolumeType: gp3, VolumeSize: !Ref GpuDiskGiB, Encrypted: true}
        # With one hop, pods can't borrow the node's role.
        MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 1}

  GpuNodes:
    Type: AWS::EKS::Nodegroup
    Properties:
      ClusterName: !Ref ClusterName
      NodeRole: !GetAtt GpuNodeRole.Arn
      Subnets: !Ref Subnets
      AmiType: AL2023_x86_64_NVIDIA
      InstanceTypes: [!Ref GpuInstanceType]
      CapacityType: !Ref GpuCapacityType
      LaunchTemplate:
        Id: !Ref GpuLaunchTemplate
        Version: !GetAtt GpuLaunchTemplate.LatestVersionNumber
      ScalingConfig: {MinSize: 0, DesiredSize: 0, MaxSize: !Ref MaxGpuNodes}
      # Only jobs that ask for a GPU tolerate it, so nothing else keeps a node alive.
      Taints:
        - {Key: nvidia.com/gpu, Value: "true", Effect: NO_SCHEDULE}
      Labels:
        # The autoscaler waits for the GPUs of a node with this label, and doesn't start another meanwhile.
        k8s.amazonaws.com/accelerator: !Ref GpuInstanceType
        # NVIDIA's device plugin runs on nodes with this one.
        nvidia.com/gpu.present: "true"
      # With no node to look at, the autoscaler reads these, the labels and the taints from the group.
      Tags:
        k8s.io/cluster-autoscaler/enabled: "true"
        k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage: !Sub "${GpuDiskGiB}G"

Outputs:
  Store:
    Description: The value for --store.
    Value: !Sub s3://${Bucket}/store
  JobRoleArn:
    Value: !GetAtt JobRole.Arn
  GpuNodeGroup:
    Value: !GetAtt GpuNodes.NodegroupName
