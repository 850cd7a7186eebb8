package container

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/csidriver"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestCSIAgentKilledInEachCall(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", attached(), csidriver.Options{})
	d.volume("db")
	// killIn lets begin lead to a call, and kills the agent once the driver has done the work.
	killIn := func(method csidriver.Method, begin func()) {
		t.Helper()
		before := len(d.Calls(method))
		d.Hang(method)
		begin()
		d.awaitCalls(method, before+1)
		n.Kill()
		d.Heal()
	}
	var pod *v1.Pod
	create := func() { pod = n.Create(n.podWith(claimed("db"), "echo -n x >>/data/runs; note runs x; "+idle)) }

	for i, methods := range [][2]csidriver.Method{{csidriver.Stage, csidriver.Unstage}, {csidriver.Publish, csidriver.Unpublish}} {
		killIn(methods[0], create)
		n.Start()
		n.Notes("runs", i+1)
		killIn(methods[1], func() { n.DeleteWithin(pod, 1) })
		n.Start()
		n.AwaitGone(pod)
		d.awaitUndone()
	}
	// Only the node's own record knows of these mounts.
	for _, method := range []csidriver.Method{csidriver.Stage, csidriver.Publish} {
		killIn(method, create)
		n.DeleteWithin(pod, 0)
		n.Start()
		d.awaitUndone()
	}
	expect.Equal(t, "the runs", read(t, filepath.Join(d.Data("db"), "runs")), "xx")
	expect.Equal(t, "mounts", n.csiMounts(), nil)
}

func TestCSIPodForceDeletedWhileTheAgentIsDown(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", inlineToo(attached()), csidriver.Options{})
	d.volume("db")
	for _, down := range []func(){n.Kill, n.CutPower} {
		pod := n.podWith(claimed("db"), "echo kept >/data/file; "+idle)
		harness.Mount(pod, "inline", d.inline())
		pod = n.Run(pod)
		n.exec(pod, "until [ -s /data/file ]; do sleep 0.1; done")
		down()
		d.Stop()
		n.DeleteWithin(pod, 0)
		// With no driver, the volume stays in use.
		n.Start()
		n.prints(n.pod("echo served"), "served")
		expect.Equal(t, "whether it is in use", d.inUse(n.Object(), "db"), true)

		expect.NoError(t, d.Start())
		d.awaitUndone()
		expect.Equal(t, "the file", read(t, filepath.Join(d.Data("db"), "file")), "kept")
		expect.Equal(t, "mounts", n.csiMounts(), nil)
	}
}

func TestCSIDriverRestarts(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", attached(), csidriver.Options{})
	d.volume("db")
	d.Hang(csidriver.Publish)
	first := n.Create(n.podWith(claimed("db"), "echo kept >/data/file; "+idle))
	d.awaitCalls(csidriver.Publish, 1)
	d.Stop()
	d.Heal()
	expect.NoError(t, d.Start())
	n.Await(first, "be Ready", harness.Ready)

	d.Stop()
	n.awaitCSINode()
	second := n.Create(n.podWith(claimed("db"), idle))
	n.awaitMountFailure(second, "not found in the list of registered CSI drivers")
	expect.Equal(t, "the file with no driver", n.exec(first, "cat /data/file"), "kept")
	n.DeleteWithin(first, 1)

	expect.NoError(t, d.Start())
	n.AwaitGone(first)
	expect.Equal(t, "the file in the next pod", n.exec(n.Await(second, "be Ready", harness.Ready), "cat /data/file"), "kept")
	d.expectInUseThroughout("db")
}

func TestCSIContainerDoesNotRestartOnAVolumeThatWasUnmounted(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", unattached(), csidriver.Options{})
	d.volume("db")
	pod := n.podWith(claimed("db"), "note runs x; until [ -e /data/end ]; do sleep 0.1; done; rm /data/end; exit 1")
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = n.Run(pod)
	n.Kill()
	expect.NoError(t, unix.Unmount(d.Calls(csidriver.Publish)[0].TargetPath, 0))
	n.Start()
	expect.NoError(t, os.WriteFile(filepath.Join(d.Data("db"), "end"), nil, 0o600))
	n.Await(pod, "say why it waits", func(pod *v1.Pod) bool { return strings.Contains(pod.Status.String(), "no longer mounted") })
	expect.Equal(t, "the runs", n.Notes("runs", 1), []string{"x"})
	n.remove(pod)
	d.awaitUndone()
}

func TestCSIAfterAPowerCutWithNoAPIServer(t *testing.T) {
	n := startCSINode(t)
	disk, local := n.startDriver("disk", attached(), csidriver.Options{}), n.startDriver("local", unattached(), csidriver.Options{})
	var pods []*v1.Pod
	for name, d := range map[string]*driver{"disk": disk, "local": local} {
		d.volume(name)
		pod := harness.Pin(n.podWith(claimed(name), "echo -n x >>/data/runs; note "+name+" $(cat /data/runs); "+idle))
		// doctor expects no other to come back where an add-on makes the network.
		pod.Spec.HostNetwork = true
		pods = append(pods, n.Run(pod))
		n.Notes(name, 1)
	}
	// The last known pods are written soon after they change, and at the latest when the agent stops.
	n.Stop()
	findings, _ := n.Subcommand("doctor").Output() // The tests' host may fail other checks.
	expect.Contains(t, "doctor's findings", strings.Join(strings.Fields(string(findings)), " "), "1 of 2 pods would come back", "the volume must be attached")
	n.Proxy.Cut()
	n.CutPower()
	expect.Equal(t, "mounts", n.csiMounts(), nil)
	before := len(disk.Calls(csidriver.Stage, csidriver.Publish))
	n.Launch()
	expect.Equal(t, "the runs of the pod whose volume is not attached", n.Notes("local", 2), []string{"x", "xx"})
	n.AwaitLog("the volume must be attached")
	expect.Equal(t, "the calls for the attached volume", len(disk.Calls(csidriver.Stage, csidriver.Publish)), before)
	expect.Equal(t, "the runs of its pod", n.Notes("disk", 1), []string{"x"})

	n.Proxy.Restore()
	expect.Equal(t, "its runs once online", n.Notes("disk", 2), []string{"x", "xx"})
	disk.expectInUseThroughout("disk")
	n.remove(pods...)
	disk.awaitUndone()
	local.awaitUndone()
}

func TestCSIResetDeletesNoData(t *testing.T) {
	for _, state := range []string{"up", "gone", "failing"} {
		t.Run(state, func(t *testing.T) {
			n := startCSINode(t)
			d := n.startDriver("disk", unattached(), csidriver.Options{})
			d.volume("db")
			pod := n.podWith(claimed("db"), "echo kept >/data/file; echo kept >/sub/file; note written yes; "+idle)
			harness.MainOf(pod).VolumeMounts = append(harness.MainOf(pod).VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/sub", SubPath: "sub"})
			pod = n.Run(pod)
			n.Notes("written", 1)
			n.Stop()
			d.abandoned = state != "up"
			switch state {
			case "gone":
				d.Stop()
			case "failing":
				d.Fail(csidriver.Unpublish, errors.New("it is busy"))
			}

			harness.Succeed(t, n.Subcommand("reset"))
			for _, name := range []string{"file", "sub/file"} {
				expect.Equal(t, name, read(t, filepath.Join(d.Data("db"), name)), "kept")
			}
			expect.Equal(t, "mounts", n.csiMounts(), nil)
			expect.Equal(t, "whether the driver undid them", len(d.Outstanding()) == 0, state == "up")
			expect.Equal(t, "whether the pod's folder is left", exists(filepath.Join(n.KubeletDir(), "pods", string(pod.UID))), false)
			n.DeleteWithin(pod, 0)
			expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
		})
	}
}
