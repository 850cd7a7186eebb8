package container

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/csidriver"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const nodeIDs = "csi.volume.kubernetes.io/nodeid"

func TestCSIVolumeFromRegistrationToDetachment(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	n.awaitCSINode()
	const rack = "example.com/rack"
	spec := inlineToo(attached())
	spec.PodInfoOnMount, spec.FSGroupPolicy = new(true), new(storagev1.FileFSGroupPolicy)
	d := n.startDriver("disk", spec, csidriver.Options{Topology: map[string]string{rack: n.Name}, MaxVolumes: 7})
	entry := d.entry()
	entry.TopologyKeys, entry.Allocatable = []string{rack}, &storagev1.VolumeNodeResources{Count: new(int32(7))}
	listed := n.awaitCSINode(entry)
	expect.Equal(t, "node IDs", n.Object().Annotations[nodeIDs], fmt.Sprintf("{%q:%q}", d.Name, d.NodeID))

	n.SetSecret("key", map[string]string{"key": "CANARY"})
	d.volume("db", func(volume *v1.PersistentVolumeSpec) {
		volume.CSI.NodeStageSecretRef = &v1.SecretReference{Namespace: n.Name, Name: "key"}
		volume.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: rack, Operator: v1.NodeSelectorOpIn, Values: []string{n.Name}}},
		}}}}
	})
	pod := n.podWith(claimed("db"), "echo kept >/data/file; note mounted $(stat -c %g /data/file):$(stat -fc %T /inline); "+idle)
	harness.Mount(pod, "inline", d.inline())
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(5)), FSGroup: new(int64(77))}
	// The scheduler finds the node by its topology.
	pod.Spec.NodeName, pod.Spec.Tolerations = "", []v1.Toleration{{Operator: v1.TolerationOpExists}}
	pod = n.Run(pod)
	expect.Equal(t, "the file's group, and the inline volume", n.Notes("mounted", 1), []string{"77:tmpfs"})
	expect.Equal(t, "whether it is in use", d.inUse(n.Object(), "db"), true)
	expect.Equal(t, "the secrets", d.Calls(csidriver.Stage)[0].Secrets, map[string]string{"key": "CANARY"})
	expect.Equal(t, "the pod's UID", d.Calls(csidriver.Publish)[0].VolumeContext["csi.storage.k8s.io/pod.uid"], string(pod.UID))
	n.expectUndisclosed("CANARY")

	n.Kill()
	n.Start()
	d.awaitCalls(csidriver.Registered, 2)
	expect.Equal(t, "the file under the next agent", n.exec(pod, "cat /data/file"), "kept")
	expect.Equal(t, "the CSINode's version", n.awaitCSINode(entry).ResourceVersion, listed.ResourceVersion)
	d.expectInUseThroughout("db")

	n.remove(pod)
	d.awaitUndone()
	d.awaitCalls(csidriver.Detach, 1)
	expect.Equal(t, "the file in the end", read(t, filepath.Join(d.Data("db"), "file")), "kept")
	expect.Equal(t, "mounts", n.csiMounts(), nil)

	d.Stop()
	n.awaitCSINode()
	expect.Equal(t, "node IDs and topology with no driver", []string{n.Object().Annotations[nodeIDs], n.Object().Labels[rack]}, []string{"", n.Name})
}

// expectInUseThroughout checks each version of the Node since the first that had the volume in use.
func (d *driver) expectInUseThroughout(handle string) {
	d.n.T.Helper()
	began := false
	for _, v := range d.n.NodeHistory.All() {
		if began && !d.inUse(v.Object, handle) {
			d.n.T.Fatalf("version %s of the Node does not have volume %s in use", v.Object.ResourceVersion, handle)
		}
		began = d.inUse(v.Object, handle)
	}
	expect.Equal(d.n.T, "whether it is in use", began, true)
}

func TestCSIStagesAfterAttachmentAndDetachesAfterUnstaging(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", attached(), csidriver.Options{})
	d.volume("db")
	d.Fail(csidriver.Attach, errors.New("no free slot"))
	pod := n.Create(n.podWith(claimed("db"), idle))
	n.awaitMountFailure(pod, "no free slot")
	d.Heal()
	n.Await(pod, "be Ready", harness.Ready)

	d.Fail(csidriver.Unstage, status.Error(codes.Internal, "the device is busy"))
	n.remove(pod)
	// The controller looks ten times a second, so it has had its chances by the third try.
	d.awaitCalls(csidriver.Unstage, 3)
	d.expectInUseThroughout("db")
	d.Heal()
	d.awaitCalls(csidriver.Detach, 1)
	expect.Equal(t, "the calls", d.methods(),
		[]csidriver.Method{csidriver.Attach, csidriver.Stage, csidriver.Publish, csidriver.Unpublish, csidriver.Unstage, csidriver.Detach})

	// Each pod wants the volume while the last one's is being undone.
	for i := range 5 {
		pod := n.podWith(claimed("db"), "echo -n x >>/data/runs; cat /data/runs")
		n.prints(pod, strings.Repeat("x", i+1))
	}
	d.awaitUndone()
}

func TestCSIVolumeThatTwoPodsShare(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", attached(), csidriver.Options{})
	d.volume("shared")
	writer, reader := n.podWith(claimed("shared"), "mkdir -p /data/sub; echo hello >/data/sub/file; note written yes; "+idle), n.podWith(claimed("shared"), idle)
	reader.Spec.Volumes[1].PersistentVolumeClaim.ReadOnly = true
	writer = n.Run(writer)
	n.Notes("written", 1)
	lastMount(reader).SubPath = "sub"
	reader = n.Run(reader)
	published := d.Calls(csidriver.Publish)
	expect.Equal(t, "which are read-only", []bool{published[0].ReadOnly, published[1].ReadOnly}, []bool{false, true})

	n.remove(writer)
	expect.Contains(t, "what the reader has", n.exec(reader, "cat /data/file; touch /data/new 2>&1 || true"), "hello", "Read-only")
	d.expectInUseThroughout("shared")
	n.remove(reader)
	d.awaitUndone()
	expect.Equal(t, "stagings and unstagings", len(d.Calls(csidriver.Stage, csidriver.Unstage)), 2)
	expect.Equal(t, "the file", read(t, filepath.Join(d.Data("shared"), "sub/file")), "hello")
}

func TestCSISecretsTokensAndRepublishing(t *testing.T) {
	n := startCSINode(t)
	spec := unattached()
	spec.PodInfoOnMount, spec.RequiresRepublish = new(true), new(true)
	spec.TokenRequests = []storagev1.TokenRequest{{Audience: "vault", ExpirationSeconds: new(int64(1200))}}
	d := n.startDriver("vault", spec, csidriver.Options{})
	n.SetSecret("stage", map[string]string{"key": "CANARY-stage"})
	d.volume("db", func(volume *v1.PersistentVolumeSpec) {
		volume.MountOptions, volume.CSI.FSType, volume.CSI.VolumeAttributes = []string{"noatime"}, "xfs", map[string]string{"tier": "fast"}
		volume.CSI.NodeStageSecretRef = &v1.SecretReference{Namespace: n.Name, Name: "stage"}
		volume.CSI.NodePublishSecretRef = &v1.SecretReference{Namespace: n.Name, Name: "publish"}
	})
	pod := n.Create(n.podWith(claimed("db"), idle))
	n.awaitMountFailure(pod, `secrets "publish" not found`)
	d.Fail(csidriver.Publish, status.Error(codes.PermissionDenied, "the key CANARY-first is wrong"))
	n.SetSecret("publish", map[string]string{"key": "CANARY-first"})
	n.awaitMountFailure(pod, "is wrong")
	d.Heal()
	n.Await(pod, "be Ready", harness.Ready)

	calls := d.Calls(csidriver.Publish)
	stage, publish := d.Calls(csidriver.Stage)[0], calls[len(calls)-1]
	expect.Equal(t, "the secrets", []string{stage.Secrets["key"], publish.Secrets["key"]}, []string{"CANARY-stage", "CANARY-first"})
	expect.Equal(t, "the mount", fmt.Sprint(stage.Capability.GetMount().GetFsType(), stage.Capability.GetMount().GetMountFlags()), "xfs[noatime]")
	const prefix = "csi.storage.k8s.io/"
	encoded := publish.VolumeContext[prefix+"serviceAccount.tokens"]
	expect.Equal(t, "the volume's context", publish.VolumeContext, map[string]string{
		"tier": "fast", prefix + "pod.name": pod.Name, prefix + "pod.namespace": n.Name, prefix + "pod.uid": string(pod.UID),
		prefix + "serviceAccount.name": "default", prefix + "ephemeral": "false", prefix + "serviceAccount.tokens": encoded,
	})
	var tokens map[string]authenticationv1.TokenRequestStatus
	expect.NoError(t, json.Unmarshal([]byte(encoded), &tokens))
	token := tokens["vault"]
	review, err := n.Admin.AuthenticationV1().TokenReviews().Create(t.Context(),
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token.Token, Audiences: []string{"vault"}}}, metav1.CreateOptions{})
	expect.NoError(t, err)
	expect.Equal(t, "the token's pod", review.Status.User.Extra["authentication.kubernetes.io/pod-uid"], authenticationv1.ExtraValue{string(pod.UID)})
	expect.Equal(t, "its lifetime", token.ExpirationTimestamp.Sub(pod.CreationTimestamp.Time).Truncate(10*time.Minute), 20*time.Minute)

	n.SetSecret("publish", map[string]string{"key": "CANARY-second"})
	again := d.awaitCalls(csidriver.Publish, len(calls)+1)[len(calls)]
	expect.Equal(t, "the secret when it is published again", again.Secrets["key"], "CANARY-second")
	expect.Equal(t, "whether the token is the same", again.VolumeContext[prefix+"serviceAccount.tokens"] == encoded, true)
	n.expectUndisclosed("CANARY", token.Token)
}

func TestCSIFSGroupPolicy(t *testing.T) {
	n := startCSINode(t)
	for name, c := range map[string]struct {
		policy     storagev1.FSGroupPolicy
		fsType     string
		mountGroup bool
		// want is the group of a file that was there, and then the one that the driver is given.
		want string
	}{
		"file":      {storagev1.FileFSGroupPolicy, "", false, "77:"},
		"none":      {storagev1.NoneFSGroupPolicy, "ext4", false, "0:"},
		"typed":     {storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, "ext4", false, "77:"},
		"untyped":   {storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, "", false, "0:"},
		"delegated": {storagev1.FileFSGroupPolicy, "ext4", true, "0:77"},
	} {
		spec := unattached()
		spec.FSGroupPolicy = &c.policy
		d := n.startDriver(name, spec, csidriver.Options{NoStaging: true, MountGroup: c.mountGroup})
		expect.NoError(t, errors.Join(os.MkdirAll(d.Data(name), 0o755), os.WriteFile(filepath.Join(d.Data(name), "old"), nil, 0o644)))
		d.volume(name, func(volume *v1.PersistentVolumeSpec) { volume.CSI.FSType = c.fsType })
		pod := n.podWith(claimed(name), "stat -c %g /data/old")
		pod.Spec.SecurityContext.FSGroup = new(int64(77))
		group := strings.TrimSpace(n.Output(pod))
		expect.Equal(t, name, group+":"+d.Calls(csidriver.Publish)[0].Capability.GetMount().GetVolumeMountGroup(), c.want)
	}
}

func TestCSIInlineAndEphemeralVolumes(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("both", inlineToo(attached()), csidriver.Options{})
	n.SetSecret("key", map[string]string{"key": "CANARY"})
	source := d.inline()
	source.CSI.VolumeAttributes, source.CSI.NodePublishSecretRef = map[string]string{"size": "small"}, new(harness.Ref("key"))
	n.prints(n.podWith(source, "touch /data/file; stat -fc %T /data"), "tmpfs")
	publish := d.Calls(csidriver.Publish)[0]
	expect.Equal(t, "its attributes and secrets", []map[string]string{publish.VolumeContext, publish.Secrets}, []map[string]string{{"size": "small"}, {"key": "CANARY"}})
	d.awaitUndone()
	expect.Equal(t, "the calls", d.methods(), []csidriver.Method{csidriver.Publish, csidriver.Unpublish})

	persistentOnly := n.startDriver("persistent", unattached(), csidriver.Options{})
	n.awaitMountFailure(n.Create(n.podWith(persistentOnly.inline(), "true")), `volume mode "Ephemeral" not supported`)
	expect.Equal(t, "its calls", persistentOnly.methods(), nil)

	volume, err := n.Admin.CoreV1().PersistentVolumes().Create(t.Context(), d.persistentVolume("generic"), metav1.CreateOptions{})
	expect.NoError(t, err)
	generic := v1.VolumeSource{Ephemeral: &v1.EphemeralVolumeSource{VolumeClaimTemplate: &v1.PersistentVolumeClaimTemplate{Spec: claimOf(volume)}}}
	n.prints(n.podWith(generic, "echo made >/data/file; cat /data/file"), "made")
	d.awaitUndone()
	expect.Equal(t, "the file", read(t, filepath.Join(d.Data("generic"), "file")), "made")
}

func TestCSIDriverThatHangsHoldsOnlyItsOwnPods(t *testing.T) {
	n := startCSINode(t)
	hung, healthy := n.startDriver("hung", inlineToo(unattached()), csidriver.Options{}), n.startDriver("healthy", attached(), csidriver.Options{})
	healthy.volume("db")
	ending := n.Run(n.podWith(hung.inline(), idle))
	hung.Hang(csidriver.Publish)
	hung.Hang(csidriver.Unpublish)
	n.DeleteWithin(ending, 1)
	hung.awaitCalls(csidriver.Unpublish, 1)
	// They are more than the agent has workers.
	var held []*v1.Pod
	for range 12 {
		held = append(held, n.Create(n.podWith(hung.inline(), "true")))
	}
	hung.awaitCalls(csidriver.Publish, 1+len(held))

	n.prints(n.podWith(claimed("db"), "echo served"), "served")
	healthy.awaitUndone()
	n.remove(n.Run(n.pod(idle)))
	expect.Equal(t, "the calls, of which none has timed out", len(hung.Calls(csidriver.Publish, csidriver.Unpublish)), 2+len(held))
	expect.Equal(t, "the phase of a pod that waits", n.Get(held[0]).Status.Phase, v1.PodPending)

	n.DeleteWithin(held[0], 1)
	hung.Heal()
	n.AwaitGone(ending)
	n.AwaitGone(held[0])
	for _, pod := range held[1:] {
		expect.Equal(t, "the phase", n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
	}
	hung.awaitUndone()
}
