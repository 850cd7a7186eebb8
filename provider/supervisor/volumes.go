package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

const (
	// A pod's volumes follow refreshBurst changes at once, and then one each refreshInterval,
	// which is still sooner than the kubelet's minute.
	refreshBurst    = 4
	refreshInterval = 30 * time.Second

	// volumeWorkers bounds the content that one pod makes the agent hold at a time.
	volumeWorkers = 8
	// maxVolumeErrors keeps a pod's status and events short.
	maxVolumeErrors = 5
)

// volumeState is what this agent has done to a pod's volumes.
type volumeState struct {
	// written is nil until it has written them.
	written *filesVersion
	tried   filesVersion
	// burstFullAt is when the pod may again have a whole burst of refreshes.
	burstFullAt time.Time
	// renewals counts the calls of renewVolumes, and renewed those after which a write has succeeded or failed.
	renewals, renewed int
}

// filesVersion tells apart the contents that a pod's volumes can have.
type filesVersion struct {
	inputs uint64
	// An ephemeral container may mount a volume that no other does.
	containers int
	// New inputs may have the FilesVersion of those that they replace.
	renewal int
}

func (w *podWorker) wantedFiles() filesVersion {
	return filesVersion{w.inputs.FilesVersion(), containerCount(w.checkpoint.Pod), w.volumes.renewals}
}

// renewVolumes has the volumes written again at once, before any container starts.
func (w *podWorker) renewVolumes() {
	w.volumes.renewals++
	w.retryNow(func(kind opKind, _ opState) bool { return kind == opMount })
}

// refreshAt is the earliest that a changed source may have the volumes written again.
func (w *podWorker) refreshAt() time.Time {
	if w.volumes.tried.containers != containerCount(w.checkpoint.Pod) || w.volumes.tried.renewal != w.volumes.renewals {
		return time.Time{}
	}
	return w.volumes.burstFullAt.Add(-(refreshBurst - 1) * refreshInterval)
}

// retryMountIfChanged cuts a failed mount's back-off short: what it lacked may have come.
func (w *podWorker) retryMountIfChanged() {
	mount := opKey{kind: opMount}
	if state, failed := w.operations[mount]; failed && w.volumes.tried != w.wantedFiles() {
		state.retryAt = earlier(state.retryAt, w.refreshAt())
		w.operations[mount] = state
	}
}

// countRefresh counts a write that a changed source has caused.
func (v *volumeState) countRefresh(now time.Time) {
	// The retries of a failing mount are not paced, so the wait needs a limit.
	wait := max(v.burstFullAt.Sub(now), 0) + refreshInterval
	v.burstFullAt = now.Add(min(wait, refreshBurst*refreshInterval))
}

// mountVolumes makes or refreshes every volume, side by side so that one whose
// source is missing does not keep the others stale.
func (w *podWorker) mountVolumes() opFunc {
	pod, in, version := w.checkpoint.Pod, w.inputs, w.wantedFiles()
	if tried := w.volumes.tried; tried.containers == version.containers && tried.renewal == version.renewal && tried.inputs != version.inputs {
		w.volumes.countRefresh(w.checkpoint.now())
	}
	w.volumes.tried = version
	w.wantVolumes()
	return func(ctx context.Context) (func(), error) {
		var group errgroup.Group
		group.SetLimit(volumeWorkers)
		mounted := mountedVolumes(pod)
		errs := make([]error, len(pod.Spec.Volumes))
		absent := make([][]absentToken, len(pod.Spec.Volumes))
		for i := range pod.Spec.Volumes {
			if spec := &pod.Spec.Volumes[i]; mounted.Has(spec.Name) {
				group.Go(func() error {
					paths, err := w.mountAndMeasure(ctx, pod, spec, in)
					for _, path := range paths {
						absent[i] = append(absent[i], absentToken{Volume: spec.Name, Path: path})
					}
					if err != nil {
						errs[i] = fmt.Errorf("MountVolume.SetUp failed for volume %q : %w", spec.Name, err)
					}
					return errs[i]
				})
			}
		}
		if group.Wait() != nil {
			errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
			return nil, errors.Join(errs[:min(len(errs), maxVolumeErrors)]...)
		}
		return func() {
			w.checkpoint.Sandbox.Mounted = true
			w.volumes.written = &version
			w.volumes.renewed = version.renewal
			w.checkpoint.Sandbox.AbsentTokens = slices.Concat(absent...)
		}, nil
	}
}

// mountVolume returns the paths of the tokens that the volume has to do without.
func (s *Supervisor) mountVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (absent []string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	target, err := s.runtime.PrepareVolume(ctx, pod, spec, in)
	if err != nil || !podspec.HasFiles(spec) {
		return nil, err
	}
	files, err := in.Files(ctx, spec)
	if err != nil {
		return nil, err
	}
	files, absent, err = volume.KeepTokens(target.Dir, files)
	if err != nil {
		return nil, err
	}
	return absent, volume.Write(target.Dir, files, target.Owner)
}
