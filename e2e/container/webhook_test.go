package container

import (
	"context"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestWebhookRefusesOnlyWhatNoContainerCanHave(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_FEATURE_GATES=Admission=true", "VKUBELET_ADMISSION_PORT=0")
	n.Kubectl("apply", "--filename=../../deploy/kubernetes/admission.yaml")
	expect.Eventually(t, "the grant", func(context.Context) error {
		return n.Command("auth", "can-i", "create", "validatingwebhookconfigurations", "--as=system:node:"+n.Name, "--as-group=system:nodes").Run()
	})
	n.Env = append(n.Env, "VKUBELET_NAMESPACE="+n.Name)
	n.Start()
	shared := n.pod(idle)
	harness.Mount(shared, "shared", v1.VolumeSource{NFS: &v1.NFSVolumeSource{Server: "nfs.invalid", Path: "/"}})
	n.RefusedAtApply(shared, "spec.volumes[1].nfs")
	n.prints(n.pod("echo admitted"), "admitted")
}
