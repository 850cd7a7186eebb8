package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/volume"
)

// filesVersion tells apart the contents that a pod's volumes can have.
type filesVersion struct {
	inputs uint64
	// An ephemeral container may mount a volume that no other does.
	members int
}

func (p *pod) wantedFiles() filesVersion {
	return filesVersion{p.inputs.FilesVersion(), len(Members(p.Pod))}
}

// mountVolumes makes or refreshes every volume, side by side so that one whose
// source is missing does not keep the others stale.
func (p *pod) mountVolumes() work {
	pod, in, version := p.Pod, p.inputs, p.wantedFiles()
	p.filesTried = version
	return func(ctx context.Context) (func(), error) {
		var group sync.WaitGroup
		errs := make([]error, len(pod.Spec.Volumes))
		for i := range pod.Spec.Volumes {
			if spec := &pod.Spec.Volumes[i]; Mounted(pod, spec.Name) {
				group.Go(func() {
					if err := p.mountVolume(ctx, pod, spec, in); err != nil {
						errs[i] = fmt.Errorf("MountVolume.SetUp failed for volume %q : %w", spec.Name, err)
					}
				})
			}
		}
		group.Wait()
		if err := errors.Join(errs...); err != nil {
			return nil, err
		}
		return func() { p.Sandbox.Mounted, p.filesWritten = true, &version }, nil
	}
}

func (s *Supervisor) mountVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) error {
	target, err := s.runtime.PrepareVolume(ctx, pod, spec, in)
	if err != nil || !provider.HasFiles(spec) {
		return err
	}
	files, err := in.Files(ctx, spec)
	if err != nil {
		return err
	}
	return volume.Write(target.Dir, files, target.Owner)
}

func (p *pod) startSandbox() work {
	pod, in := p.Pod, p.inputs
	return func(ctx context.Context) (func(), error) {
		ips, err := p.runtime.StartSandbox(ctx, pod, in)
		if err != nil {
			return nil, err
		}
		return func() {
			p.Sandbox.Started, p.Sandbox.IPs, p.Sandbox.OnHost = true, ips, slices.Contains(ips, p.nodeIPs[0])
		}, nil
	}
}

func (p *pod) stopSandbox() work {
	uid, intended := p.Pod.UID, p.intendedRuns(Members(p.Pod)...)
	return func(ctx context.Context) (func(), error) {
		if launched, err := p.anyLaunched(ctx, intended); launched || err != nil {
			return nil, err
		}
		if err := p.runtime.StopSandbox(ctx, uid); err != nil {
			return nil, err
		}
		return func() { p.Sandbox.Stopped = true }, nil
	}
}

// noticeLostSandbox starts the pod's set-up afresh if a reboot, or anything else
// that left no container alive, took its sandbox.
func (p *pod) noticeLostSandbox() {
	whole := p.Sandbox.BootID == p.bootID && (!p.Sandbox.Started || p.runtime.HasSandbox(p.Pod))
	if whole || p.ending() || p.anyAlive() {
		return
	}
	if p.Sandbox.Started {
		p.inform("", "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.")
	}
	p.Sandbox, p.unsaved = sandbox{Generation: p.Sandbox.Generation + 1, BootID: p.bootID}, true
}
