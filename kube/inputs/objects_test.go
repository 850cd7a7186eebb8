package inputs

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func TestClaim(t *testing.T) {
	type claim = v1.PersistentVolumeClaim
	type volume = v1.PersistentVolume
	pod := testPod("web")
	onNode := func(name string) *v1.VolumeNodeAffinity {
		return &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchFields: []v1.NodeSelectorRequirement{{Key: "metadata.name", Operator: v1.NodeSelectorOpIn, Values: []string{name}}},
		}}}}
	}
	for name, tc := range map[string]struct {
		ephemeral bool
		change    func(*claim, *volume)
		want      string
	}{
		"in-tree and malformed": {want: "failed to translate in-tree PV disk", change: func(_ *claim, v *volume) {
			v.Spec.AWSElasticBlockStore = &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://zone/a/b"}
		}},
		"bound":   {change: func(*claim, *volume) {}},
		"missing": {change: func(c *claim, _ *volume) { c.Name = "other" }, want: "error processing PVC ns/web-data: failed to fetch PVC from API server"},
		"unbound": {change: func(c *claim, _ *volume) { c.Status.Phase = v1.ClaimPending }, want: "error processing PVC ns/web-data: PVC is not bound"},
		"deleted": {change: func(c *claim, _ *volume) { c.DeletionTimestamp = new(metav1.Now()) }, want: "PVC is being deleted"},
		"deleted but protected": {change: func(c *claim, _ *volume) {
			c.DeletionTimestamp, c.Finalizers = new(metav1.Now()), []string{protectionFinalizer}
		}},
		"another claim's volume": {change: func(_ *claim, v *volume) { v.Spec.ClaimRef.UID = "other" }, want: "PV disk is not bound to this claim"},
		"another node's volume": {
			change: func(_ *claim, v *volume) { v.Spec.NodeAffinity = onNode("other") },
			want:   `MountVolume.NodeAffinity check failed for volume "disk" : no matching NodeSelectorTerms`,
		},
		"ephemeral": {ephemeral: true, change: func(c *claim, _ *volume) {
			c.OwnerReferences = []metav1.OwnerReference{{UID: pod.UID, Controller: new(true)}}
		}},
		"ephemeral of another pod": {ephemeral: true, change: func(*claim, *volume) {}, want: "pod is not owner"},
	} {
		pvc := &claim{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web-data", UID: "claim"}}
		pvc.Spec.VolumeName, pvc.Status.Phase = "disk", v1.ClaimBound
		pv := &volume{ObjectMeta: metav1.ObjectMeta{Name: "disk"}}
		pv.Spec.ClaimRef, pv.Spec.NodeAffinity = &v1.ObjectReference{UID: "claim"}, onNode("node")
		tc.change(pvc, pv)
		source := v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "web-data"}}
		if tc.ephemeral {
			source = v1.VolumeSource{Ephemeral: &v1.EphemeralVolumeSource{}}
		}
		inCluster(t, []runtime.Object{pvc, pv}, func(t *testing.T, c *cluster) {
			c.opts.Node = func(string) *v1.Node { return &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node"}} }
			got, err := c.For(pod).Claim(t.Context(), &v1.Volume{Name: "data", VolumeSource: source})
			if tc.want == "" && (err != nil || got.Name != "disk") || tc.want != "" && (err == nil || !strings.Contains(err.Error(), tc.want)) {
				t.Errorf("%s: got the error %v, want %q", name, err, tc.want)
			}
		})
	}
}

func TestPullSecretsSkipWhatIsMissing(t *testing.T) {
	login := secret("login", v1.DockerConfigJsonKey, "{}")
	login.Type = v1.SecretTypeDockerConfigJson
	inCluster(t, []runtime.Object{login}, func(t *testing.T, c *cluster) {
		pod := testPod("web")
		pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{named("absent"), named(""), named("login")}
		equal(t, []*v1.Secret{login}, c.For(pod).PullSecrets(t.Context()))
		equal(t, 1, len(c.events))
		equal(t, "FailedToRetrieveImagePullSecret", c.events[0].Reason)
		equal(t, "Unable to retrieve some image pull secrets (absent); attempting to pull the image may not succeed.", c.events[0].Message)
		c.wantWatches(0)
	})
}

func TestClusterDNS(t *testing.T) {
	inCluster(t, nil, func(t *testing.T, c *cluster) { equal(t, nil, c.For(testPod("web")).ClusterDNS()) })
	addresses := []string{"10.96.0.10", "fd00::a"}
	service := &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "kube-dns"},
		Spec:       v1.ServiceSpec{ClusterIP: addresses[0], ClusterIPs: addresses, Ports: []v1.ServicePort{{Port: 53}}},
	}
	inCluster(t, []runtime.Object{service}, func(t *testing.T, c *cluster) { equal(t, addresses, c.For(testPod("web")).ClusterDNS()) })
}
