package main

import "slices"

// knownFailure is a test that a provider cannot pass.
type knownFailure struct {
	// test is the test's full name, less the tags at its end.
	test string
	why  string
}

// knownFailures is what docs/cluster.md and docs/slurm.md publish.
func knownFailures(provider string) []knownFailure {
	switch provider {
	case clusterProvider:
		return []knownFailure{{
			test: "[sig-node] Pods should contain environment variables for services",
			why:  "The variables would give home ClusterIPs, which in the remote cluster lead nowhere, or to an unrelated Service.",
		}}
	case slurmProvider:
		return slurmFailures()
	}
	return nil
}

func slurmFailures() []knownFailure {
	const unrouted = "A pod's network is its own: nothing outside the pod reaches it, and it has no published IP."
	return slices.Concat(
		failFor(unrouted, "[sig-network] Networking Granular Checks: Pods should function for ",
			"intra-pod communication: http", "intra-pod communication: udp", "node-pod communication: http", "node-pod communication: udp"),
		failFor(unrouted, "[sig-node] Container Lifecycle Hook when create a pod with lifecycle hook should execute ",
			"poststart exec hook properly", "poststart http hook properly", "poststart https hook properly",
			"prestop exec hook properly", "prestop http hook properly", "prestop https hook properly"),
		failFor("The test's containers are privileged, and a job has no privileges but its user's.", "[sig-storage] HostPath should ",
			"support r/w", "support subPath"),
		failFor("The test mounts all of /tmp, and no hostPath may hold the agent's state or jobs' scratch folders.", "[sig-storage] HostPath should ",
			"give a volume the correct mode"),
		failFor("A container has one UID, so a setuid program cannot become root.",
			"[sig-node] Security Context when creating containers with AllowPrivilegeEscalation should allow privilege escalation when ",
			"not explicitly set and uid != 0", "true"),
	)
}

// failFor lists tests that fail for one reason, and whose names begin alike.
func failFor(why, prefix string, endings ...string) []knownFailure {
	var failures []knownFailure
	for _, ending := range endings {
		failures = append(failures, knownFailure{test: prefix + ending, why: why})
	}
	return failures
}
