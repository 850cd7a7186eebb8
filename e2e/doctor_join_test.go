package e2e

import (
	"testing"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestDoctorNamesWhatHoldsUpAJoin(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	bootstrap := "VKUBELET_BOOTSTRAP_KUBECONFIG=" + j.useFile(j.Proxy.Address)
	runDoctor(j.Node, "KUBECONFIG="+j.cluster.Kubeconfig).has("FAIL configuration", "fix: unset KUBECONFIG")

	j.Launch()
	name := j.awaitPending("join").Name
	runDoctor(j.Node).has("FAIL joining", "fix: kubectl certificate approve "+name)
	j.Stop()
	j.kubectl("certificate", "deny", name)
	runDoctor(j.Node).has("FAIL joining", "was denied", "kubectl delete csr "+name)
	j.kubectl("delete", "csr", name)
	runDoctor(j.Node).has("ok joining")

	t.Log("the settings are put right under an agent that still has the wrong ones")
	j.forgetToken()
	j.useToken()
	j.Env = append(j.Env, "VKUBELET_TOKEN=zzzzzz.0123456789abcdef")
	j.Launch()
	j.AwaitLog("unknown or has expired")
	j.forgetToken()
	runDoctor(j.Node, bootstrap).has("FAIL joining", "fix: restart the agent")
}
