package container

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/csidriver"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// grown names the volume and the claim that are resized.
const grown = "db"

// resize does a resizer's part. An older one does not know of recovery.
func (d *driver) resize(size string, recovery bool) {
	d.n.T.Helper()
	n, more := d.n, ""
	if recovery {
		more = fmt.Sprintf(`, "allocatedResources": {"storage": %q}, "allocatedResourceStatuses": {"storage": "NodeResizePending"}`, size)
	}
	n.Kubectl("patch", "pv", n.Name+"-"+grown, fmt.Sprintf(`--patch={"spec": {"capacity": {"storage": %q}}}`, size))
	n.Kubectl("patch", "pvc", grown, "--subresource=status",
		`--patch={"status": {"conditions": [{"type": "FileSystemResizePending", "status": "True"}]`+more+`}}`)
}

func (n node) expectClaim(want string) {
	n.T.Helper()
	claim, err := n.Admin.CoreV1().PersistentVolumeClaims(n.Name).Get(n.T.Context(), grown, metav1.GetOptions{})
	expect.NoError(n.T, err)
	got := []string{claim.Status.Capacity.Storage().String(), fmt.Sprint(claim.Status.AllocatedResourceStatuses)}
	for _, condition := range claim.Status.Conditions {
		got = append(got, string(condition.Type))
	}
	expect.Equal(n.T, "the claim's status", strings.Join(got, " "), want)
}

func TestCSIVolumeIsExpandedWhenItIsMounted(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", unattached(), csidriver.Options{})
	n.SetSecret("key", map[string]string{"key": "CANARY"})
	d.volume(grown, func(volume *v1.PersistentVolumeSpec) {
		volume.CSI.NodeExpandSecretRef = &v1.SecretReference{Namespace: n.Name, Name: "key"}
	})
	use := func() { n.prints(n.podWith(claimed(grown), "echo served"), "served") }

	d.resize("2Mi", false)
	reader := n.podWith(claimed(grown), "echo served")
	reader.Spec.Volumes[1].PersistentVolumeClaim.ReadOnly = true
	n.prints(reader, "served")
	n.expectClaim("1Mi map[] FileSystemResizePending")
	use()
	n.expectClaim("2Mi map[]")
	use()
	calls := d.Calls(csidriver.Expand)
	expect.Equal(t, "the calls, the size and the secrets", fmt.Sprint(len(calls), calls[0].Size, calls[0].Secrets), "1 2097152 map[key:CANARY]")

	// A failure holds the pod, unless the driver says that trying again is of no use.
	d.resize("3Mi", true)
	d.Fail(csidriver.Expand, status.Error(codes.Unavailable, "try later, CANARY"))
	pod := n.Create(n.podWith(claimed(grown), "true"))
	n.awaitMountFailure(pod, "try later")
	n.expectClaim("2Mi map[storage:NodeResizeInProgress] FileSystemResizePending")
	d.Fail(csidriver.Expand, status.Error(codes.OutOfRange, "too large, CANARY"))
	n.Await(pod, "finish", harness.Finished)
	n.expectClaim("2Mi map[storage:NodeResizeInfeasible] FileSystemResizePending NodeResizeError")
	expect.Contains(t, "the claim", n.Kubectl("get", "pvc", grown, "--output=yaml"), "[withheld]")
	n.expectUndisclosed("CANARY")

	d.resize("3Mi", true)
	d.Fail(csidriver.Expand, status.Error(codes.FailedPrecondition, "it is in use"))
	use()
	d.Heal()
	d.resize("4Mi", true)
	use()
	n.expectClaim("4Mi map[]")
	for _, reason := range []string{"FileSystemResizeFailed", "FileSystemResizeSuccessful"} {
		n.Events.Await(t, reason, func(v harness.Version[*v1.Event]) bool { return v.Object.Reason == reason })
	}
}

func TestCSIDriverServesInTreeVolumes(t *testing.T) {
	n := startCSINode(t)
	const zone = "topology.ebs.csi.aws.com/zone"
	d := n.startDriver("disk", attached(), csidriver.Options{Name: "ebs.csi.aws.com", Topology: map[string]string{zone: "a"}})
	entry := d.entry()
	entry.TopologyKeys = []string{zone}
	expect.Contains(t, "the migrated plugins", n.awaitCSINode(entry).Annotations[v1.MigratedPluginsAnnotationKey], "kubernetes.io/aws-ebs")
	d.volume("db", func(volume *v1.PersistentVolumeSpec) {
		volume.CSI, volume.AWSElasticBlockStore = nil, &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://a/vol-1", FSType: "xfs"}
		volume.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelTopologyZone, Operator: v1.NodeSelectorOpIn, Values: []string{"a"}}},
		}}}}
	})
	pod := n.podWith(claimed("db"), "echo served")
	// The scheduler goes by the translated topology, which is all that this Node has, only if it sees the annotation.
	pod.Spec.NodeName, pod.Spec.Tolerations = "", []v1.Toleration{{Operator: v1.TolerationOpExists}}
	n.prints(pod, "served")
	stage := d.Calls(csidriver.Stage)[0]
	expect.Equal(t, "the volume", []string{stage.Volume, stage.Capability.GetMount().GetFsType()}, []string{"vol-1", "xfs"})
	d.awaitUndone()
}
