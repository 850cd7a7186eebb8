package providertest_test

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/mock"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

// A provider's first test is the contract.
func ExampleRun() {
	testContract := func(t *testing.T) {
		providertest.Run(t, providertest.Opener(mock.Kind()), providertest.Options{})
	}
	_ = testContract // In a test file, this is func TestContract.
}

// An Agent drives the provider in the tests of what is particular to it.
func ExampleAgent() {
	testScriptedExit := func(t *testing.T) {
		agent := providertest.NewAgent(t, providertest.Opener(mock.Kind()))
		pod := providertest.NewPod("job", v1.RestartPolicyNever, providertest.Shell("main", "busybox", "true"))
		pod.Annotations = map[string]string{"mock.virtual-kubelet.io/exit-code": "3"}

		if status := agent.Start(pod).AwaitFinished(); status.Phase != v1.PodFailed {
			t.Errorf("the pod is %s", status.Phase)
		}
	}
	_ = testScriptedExit // In a test file, this is func TestScriptedExit.
}
