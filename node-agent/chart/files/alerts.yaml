# Prometheus rules. Each alert keeps the label `namespace`, which tells installations apart.
groups:
  - name: solopod
    rules:
      - alert: SolopodNoLeader
        expr: max by (namespace) (solopod_leader) == 0 or absent(solopod_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is active, so no pod starts or stops. Read the replicas' logs.
      - alert: SolopodPodsWaiting
        expr: solopod_fleet_queue_depth{queue="pods"} > 0 unless ignoring (queue) sum without (stage, source) (increase(solopod_instance_obtain_seconds_count[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods wait for instances, and none has got one lately. `node-agent status` gives the reason.
      - alert: SolopodEc2CallsRefused
        expr: sum by (namespace, action, result) (increase(solopod_ec2_calls_total{result=~"denied|quota", action!="DescribeHosts"}[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: EC2 keeps refusing a call for a permission or a quota. Run `node-agent doctor` in the controller's pod.
      - alert: SolopodEc2Unavailable
        expr: sum by (namespace) (rate(solopod_ec2_calls_total{result=~"throttled|unavailable"}[10m])) / sum by (namespace) (rate(solopod_ec2_calls_total[10m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most EC2 calls are throttled or get no answer. Running pods are not affected.
      - alert: SolopodAgentsSilent
        expr: sum by (namespace) (solopod_agents_silent) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Agents cannot be reached, so their pods are not Ready. Check the security groups and routes to them.
      - alert: SolopodInstancesDoNotBoot
        expr: sum by (namespace) (increase(solopod_boot_timeouts_total[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: New instances' agents do not answer. Read an instance's console output, and check the agent's port.
      - alert: SolopodWarmPoolShort
        expr: solopod_instances < solopod_pool_target / 2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A warm pool is under half its size. `kubectl get instanceclasses` gives the reason.
      - alert: SolopodLeaksSwept
        expr: sum by (namespace) (increase(solopod_swept_instances_total[1h])) > 5
        labels: {severity: warning}
        annotations:
          summary: Many instances had no pod and were terminated. Look for forced deletions of pods.
      - alert: SolopodLogsLost
        expr: sum by (namespace) (increase(solopod_log_archive_failures_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Finished pods' logs were not all kept. The pods' annotation solopod.io/log-archive-failure says why.
      - alert: SolopodPodsLackSecurityGroups
        expr: sum by (namespace) (solopod_pods_missing_security_groups) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods that are older than the policy that selects them have no branch interface. Recreate them.
      - alert: SolopodBranchDeleted
        expr: sum by (namespace) (solopod_pods_missing_branch_interface) > 0
        labels: {severity: critical}
        annotations:
          summary: Someone deleted the branch interfaces of running pods, which now have no network. Recreate them.
      - alert: SolopodPolicyBroken
        expr: sum by (namespace) (solopod_security_group_policies_broken) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A SecurityGroupPolicy cannot be applied. Its Warning event says why.
