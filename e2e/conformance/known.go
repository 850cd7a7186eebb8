package main

// knownFailure is a test that a provider cannot pass.
type knownFailure struct {
	// test is the test's full name, less the tags at its end.
	test string
	why  string
}

// knownFailures is what docs/cluster.md publishes.
func knownFailures(provider string) []knownFailure {
	if provider != clusterProvider {
		return nil
	}
	return []knownFailure{{
		test: "[sig-node] Pods should contain environment variables for services",
		why:  "The variables would give home ClusterIPs, which in the remote cluster lead nowhere, or to an unrelated Service.",
	}}
}
