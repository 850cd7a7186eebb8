package mixin

import (
	"fmt"
	"io"
	"net"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

// What the pods use, and so what both nodes must report.
const (
	mebibyte = 1 << 20

	// spinnerCores is so little that a busy machine still gives it.
	spinnerCores = 0.05
	heldBytes    = 64 * mebibyte
	cachedBytes  = 24 * mebibyte
	downloaded   = 16 * mebibyte
	uploaded     = 8 * mebibyte
	writtenBytes = 16 * mebibyte
	readBytes    = 8 * mebibyte
	claimBytes   = 32 * mebibyte
	claimUsed    = 8 * mebibyte
	claimInodes  = 1000
	loggedBytes  = mebibyte
	podCount     = 8
)

// servePeer sends each client its download, and takes its upload. It returns the port.
func servePeer(t *testing.T) int32 {
	t.Helper()
	listener, err := net.Listen("tcp", machine.IP+":0")
	expect.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			// A failure shows in the figures.
			_, _ = io.CopyN(io.Discard, conn, uploaded)
			_, _ = conn.Write(make([]byte, downloaded))
			conn.Close()
		}
	}()
	return harness.PortOf(listener)
}

// startLoad creates the pods, which stay once they have used what they will.
func startLoad(n *harness.Node, peerPort int32, disk string) (pods []*v1.Pod) {
	n.T.Helper()
	newPod := func(name, script string) *v1.Pod {
		pod := n.Pod(name, "trap 'exit 0' TERM; "+script+"\nidle")
		harness.MainOf(pod).Image = suite.busybox
		pods = append(pods, pod)
		return pod
	}
	limit := func(pod *v1.Pod, name v1.ResourceName, amount string) {
		harness.MainOf(pod).Resources.Limits = v1.ResourceList{name: resource.MustParse(amount)}
	}
	limit(newPod("spinner", "while :; do :; done &"), v1.ResourceCPU, fmt.Sprint(spinnerCores))
	// dd holds its block until the pipe has taken it all.
	newPod("holder", fmt.Sprintf("dd if=/dev/zero bs=%d count=1 | sleep 1000000 &", heldBytes))
	newPod("transfer", fmt.Sprintf("{ head -c %d /dev/zero; sleep 1000000; } | nc %s %d | { head -c %d >/dev/null; touch /fetched; } & until [ -e /fetched ]; do sleep 0.2; done",
		uploaded, machine.IP, peerPort, downloaded))
	// Direct I/O is charged to the container under either version of cgroups.
	writer := newPod("writer", fmt.Sprintf("dd if=/dev/zero of=/disk/%[1]s bs=1M count=%[2]d oflag=direct; dd if=/disk/%[1]s of=/dev/null bs=1M count=%[3]d iflag=direct",
		n.Name, writtenBytes/mebibyte, readBytes/mebibyte))
	harness.Mount(writer, "disk", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: disk}})
	limit(newPod("greedy", "dd if=/dev/zero of=/dev/null bs=64M count=1"), v1.ResourceMemory, "32Mi")

	probed := harness.MainOf(newPod("probed", fmt.Sprintf("yes $(printf %%01023d 0) | head -c %d", loggedBytes)))
	always := func(command string) *v1.Probe {
		return &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{command}}}, PeriodSeconds: 2, TimeoutSeconds: 60}
	}
	probed.LivenessProbe, probed.ReadinessProbe = always("true"), always("false")

	claim := bindClaim(n)
	harness.Mount(newPod("filler", fmt.Sprintf("head -c %d /dev/zero >/data/file", claimUsed)), "data", claim)
	// Shared memory is page cache that the kernel cannot drop.
	harness.Mount(newPod("sharer", fmt.Sprintf("head -c %d /dev/zero >/dev/shm/cached", cachedBytes)), "data", claim)
	for i, pod := range pods {
		pods[i] = n.Create(pod)
	}
	return pods
}

func bindClaim(n *harness.Node) v1.VolumeSource {
	n.T.Helper()
	size, modes := v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Mi")}, []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
	// Nothing else changes the figures of a file system of its own.
	dir := mount(n.T, "-t", "tmpfs", "-o", fmt.Sprintf("size=%d,nr_inodes=%d", claimBytes, claimInodes), "tmpfs")
	_, err := n.Admin.CoreV1().PersistentVolumes().Create(n.T.Context(), &v1.PersistentVolume{
		ObjectMeta: harness.Named(n.Name),
		Spec: v1.PersistentVolumeSpec{
			PersistentVolumeSource: v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: dir}}, Capacity: size, AccessModes: modes,
			NodeAffinity: &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
				MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpIn, Values: []string{n.Name}}},
			}}}},
		},
	}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	claim, err := n.Admin.CoreV1().PersistentVolumeClaims(n.Name).Create(n.T.Context(), &v1.PersistentVolumeClaim{
		ObjectMeta: harness.Named("data"),
		Spec:       v1.PersistentVolumeClaimSpec{VolumeName: n.Name, AccessModes: modes, Resources: v1.VolumeResourceRequirements{Requests: size}},
	}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	return v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
}
