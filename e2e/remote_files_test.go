package e2e

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// The remote node here needs no such change, but a kubelet would otherwise wait a minute.
func TestRemotePodChangesTwiceAfterEachOfItsVolumes(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome()
	n.SetConfigMap("config", map[string]string{"key": "first"})
	pod := n.Pod("reader", harness.Idle)
	harness.Mount(pod, "config", harness.ConfigMapVolume("config"))
	harness.Mount(pod, "secret", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "secret", Optional: new(true)}})
	harness.Mount(pod, "self", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		{Path: "go", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.annotations['example.com/go']"}},
	}}})
	pod = n.Run(pod)

	// awaitChanges waits until the twin's annotation has had that many values after its first.
	awaitChanges := func(want int) {
		t.Helper()
		seen := map[string]bool{}
		r.AwaitTwin(t, pod, "change", func(twin *v1.Pod) bool {
			for _, version := range r.Pods.Of(twin.UID) {
				seen[version.Annotations["virtual-kubelet.io/volumes-version"]] = true
			}
			return len(seen) > want
		})
		expect.Equal(t, "changes of the twin", len(seen)-1, want)
	}
	awaitChanges(0)
	n.Patch(pod, `{"metadata": {"annotations": {"example.com/go": "yes"}}}`)
	awaitChanges(2)
	n.SetConfigMap("config", map[string]string{"key": "second"})
	awaitChanges(4)
	n.SetSecret("secret", map[string]string{"key": "new"})
	awaitChanges(6)
}

func TestRemotePodStartsWithItsHomeFullName(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome("VKUBELET_CLUSTER_DOMAIN=home.test")
	pod := n.Pod("named", "cat etc/hosts")
	pod.Spec.Hostname, pod.Spec.Subdomain = "db-0", "db"
	expect.Contains(t, "the hosts file", n.Output(pod), "\n127.0.0.1\tdb-0.db."+n.Name+".svc.home.test\tdb-0\n")
	for _, v := range n.PodHistory.All() {
		if status := v.Object.Status.String(); strings.Contains(status, "etc-hosts") {
			t.Errorf("the pod's status tells of the provider's volume: %s", status)
		}
	}
}
