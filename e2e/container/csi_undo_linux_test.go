package container

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/csidriver"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestCSIClaimsAreUnstagedAtShutdownAndComeBack(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	// The agent asks systemctl whether the host is going down, if a service manager listens to it.
	notify, err := net.ListenPacket("unixgram", filepath.Join(n.Dir, "notify"))
	expect.NoError(t, err)
	t.Cleanup(func() { _ = notify.Close() })
	go func() {
		for buffer := make([]byte, 4096); ; {
			if _, _, err := notify.ReadFrom(buffer); err != nil {
				return
			}
		}
	}()
	setSystemState := func(state string) {
		expect.NoError(t, harness.WriteFile(filepath.Join(n.Dir, "systemctl"), []byte("#!/bin/sh\necho "+state+"\n"), 0o755))
	}
	setSystemState("stopping")
	n.Env = append(n.Env, "NOTIFY_SOCKET="+notify.LocalAddr().String(), "PATH="+n.Dir+":"+os.Getenv("PATH"))
	n.Start()
	d := n.startDriver("disk", inlineToo(attached()), csidriver.Options{})
	d.volume("db")
	pod := n.podWith(claimed("db"), "echo -n x >>/sub/runs; echo -n x >>/inline/runs; note runs $(cat /data/sub/runs):$(cat /inline/runs); "+idle)
	harness.MainOf(pod).VolumeMounts = append(harness.MainOf(pod).VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/sub", SubPath: "sub"})
	harness.Mount(pod, "inline", d.inline())
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = n.Run(pod)
	n.Notes("runs", 1)

	n.Stop()
	expect.Equal(t, "calls of unstage", len(d.Calls(csidriver.Unstage)), 1)
	expect.Equal(t, "mounts", n.csiMounts(), []string{filepath.Join(n.KubeletDir(), "pods", string(pod.UID), "volumes/kubernetes.io~csi/inline/mount")})

	// The host stays up after all, so the pod still has its sandbox.
	setSystemState("running")
	n.Start()
	expect.Equal(t, "the runs", n.Notes("runs", 2), []string{"x:x", "xx:xx"})
	n.remove(pod)
	d.awaitUndone()
}

func TestCSIOperatorGivesUpOnADriverThatIsGone(t *testing.T) {
	n := startCSINode(t)
	d := n.startDriver("disk", unattached(), csidriver.Options{})
	d.abandoned = true
	d.volume("db")
	pod := n.Run(n.podWith(claimed("db"), "echo kept >/data/file; note written yes; "+idle))
	n.Notes("written", 1)
	d.Stop()
	n.Delete(pod)
	file := filepath.Join(n.KubeletDir(), "pods", string(pod.UID), "volumes/kubernetes.io~csi", n.Name+"-db", "vol_data.json")
	n.Events.Await(t, "the event that says how to give up", func(v harness.Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == pod.UID && v.Object.Reason == "FailedKillPod" && strings.Contains(v.Object.Message, "delete "+file)
	})
	expect.NoError(t, os.Remove(file))
	n.AwaitGone(pod)
	expect.Equal(t, "whether the pod's folder is left", exists(filepath.Join(n.KubeletDir(), "pods", string(pod.UID))), false)
	staged, err := filepath.Glob(filepath.Join(n.KubeletDir(), "plugins/kubernetes.io/csi", d.Name, "*/vol_data.json"))
	if err != nil || len(staged) != 1 {
		t.Fatalf("the records of staged volumes are %v: %v", staged, err)
	}
	n.AwaitLog("delete " + staged[0])
	expect.NoError(t, os.Remove(staged[0]))
	expect.Eventually(t, "the staged volume to go", func(context.Context) error {
		if exists(filepath.Dir(staged[0])) {
			return fmt.Errorf("the mounts are %v", n.csiMounts())
		}
		return nil
	})
	expect.Equal(t, "the file", read(t, filepath.Join(d.Data("db"), "file")), "kept")
}
