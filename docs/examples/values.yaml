# Helm values for installing by hand; `node-agent init` writes its own. Replace every id and name.
image:
  repository: 123456789012.dkr.ecr.eu-west-1.amazonaws.com/solopod/node-agent

serviceAccount:
  roleArn: arn:aws:iam::123456789012:role/solopod

config:
  cluster: production
  region: eu-west-1
  nodes:
    - name: solopod
      subnets: [subnet-0123456789abcdef0, subnet-0123456789abcdef1]
  agent:
    securityGroup: sg-0123456789abcdef0 # lets node-agent reach port 9440
  logArchive:
    s3: s3://example-pod-logs/production

instanceClasses:
  default:
    instanceTypes: [m7i.*, m6i.*]
    securityGroups: [sg-0123456789abcdef1] # what the pods may reach, and be reached by
