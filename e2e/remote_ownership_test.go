package e2e

import (
	"maps"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const homeClusterKey, homeNodeKey = "virtual-kubelet.io/home-cluster", "virtual-kubelet.io/home-node"

// lookAlike is an object's name and marks, but for one label.
func lookAlike(of metav1.ObjectMeta, name, key string) metav1.ObjectMeta {
	labels := maps.Clone(of.Labels)
	labels[key] = "other"
	return metav1.ObjectMeta{Name: name, Labels: labels, Annotations: of.Annotations}
}

func TestRemoteObjectsWithoutOurMarkAreNeverTouched(t *testing.T) {
	t.Parallel()
	r := harness.StartRemote(t)
	n := r.StartHome("VKUBELET_CLUSTER_ID=home")
	core := r.Worker.Admin.CoreV1()
	n.SetSecret("secret", map[string]string{"key": "ours"})
	reader := func(name string) *v1.Pod {
		pod := n.Pod(name, "cat secret/key")
		harness.Mount(pod, "secret", harness.SecretVolume("secret"))
		return n.Create(pod)
	}
	first := reader("first")
	twin := r.AwaitTwin(t, first, "finish", harness.Finished)
	namespace, err := core.Namespaces().Get(t.Context(), twin.Namespace, metav1.GetOptions{})
	expect.NoError(t, err)
	ours := readRemote(r, namespace.Name)
	for _, object := range append(ours.objects(), namespace) {
		labels := object.GetLabels()
		expect.Equal(t, "the mark of "+object.GetName(), labels[homeClusterKey]+" "+labels[homeNodeKey], "home "+n.Name)
	}
	mirror := ours.secrets[slices.IndexFunc(ours.secrets, func(secret v1.Secret) bool { return string(secret.Data["key"]) == "ours" })]
	n.Delete(first)
	awaitRemoteClean(r, namespace.Name)

	// These are just what an agent clears away at its start, but for their marks.
	n.Stop()
	plant := func(podMeta, secretMeta metav1.ObjectMeta) {
		spec := v1.PodSpec{Containers: r.Worker.Pod("", "true").Spec.Containers, SchedulingGates: []v1.PodSchedulingGate{{Name: "example.com/held"}}}
		_, err := core.Pods(namespace.Name).Create(t.Context(), &v1.Pod{ObjectMeta: podMeta, Spec: spec}, metav1.CreateOptions{})
		expect.NoError(t, err)
		_, err = core.Secrets(namespace.Name).Create(t.Context(),
			&v1.Secret{ObjectMeta: secretMeta, StringData: map[string]string{"key": "theirs"}}, metav1.CreateOptions{})
		expect.NoError(t, err)
	}
	plant(lookAlike(twin.ObjectMeta, twin.Name, homeClusterKey), lookAlike(mirror.ObjectMeta, mirror.Name, homeClusterKey))
	plant(lookAlike(twin.ObjectMeta, "of-another-node", homeNodeKey), lookAlike(mirror.ObjectMeta, "of-another-node", homeNodeKey))
	plant(harness.Named("unmarked"), harness.Named("unmarked"))
	versions := func() map[types.UID]string {
		found := map[types.UID]string{}
		for _, object := range readRemote(r, namespace.Name).objects() {
			found[object.GetUID()] = object.GetResourceVersion()
		}
		return found
	}
	planted := versions()
	n.Start()

	blocked := reader("blocked")
	expect.Contains(t, "why a pod whose mirror's name is taken waits", n.AwaitEvent(blocked, "RemoteError").Message, mirror.Name)
	passing := n.Run(n.Pod("passing", harness.Idle))
	for _, pod := range []*v1.Pod{blocked, passing} {
		n.Delete(pod)
		n.AwaitGone(pod)
	}
	awaitTrue(t, "our own objects to go", func() bool { return len(versions()) <= len(planted) })

	_, err = core.Namespaces().Patch(t.Context(), namespace.Name, types.MergePatchType,
		[]byte(`{"metadata": {"labels": {"`+homeClusterKey+`": "other"}}}`), metav1.PatchOptions{})
	expect.NoError(t, err)
	n.Stop()
	n.Start()
	homeless := n.Create(n.Pod("homeless", "true"))
	expect.Contains(t, "why a pod whose namespace is taken waits", n.AwaitEvent(homeless, "RemoteError").Message, namespace.Name)
	expect.Equal(t, "the others' objects", versions(), planted)
}
