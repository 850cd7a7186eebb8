package slurm

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/images"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// housekeepingPeriod is how often the shared folder is searched for what no pod needs.
const housekeepingPeriod = 5 * time.Minute

// openFolder reads every job's folder, so that the first Sync, the link and the image cache know of the jobs.
func (p *slurmProvider) openFolder() (err error) {
	if p.dir, err = spool.Open(string(p.settings.SharedDir), p.host.ClusterID, p.host.NodeName); err != nil {
		return err
	}
	uids, err := p.dir.Jobs()
	if err != nil {
		return err
	}
	var reading errgroup.Group
	reading.SetLimit(maxFolderCalls)
	for _, uid := range uids {
		p.mu.Lock()
		j := p.track(uid)
		j.facts.adopted = true
		read := p.readFolder(j)
		p.mu.Unlock()
		reading.Go(func() error {
			// After an error, the pod's first step reads again.
			commit, _ := read()
			p.mu.Lock()
			defer p.mu.Unlock()
			commit()
			j.status = j.facts.status(p.moment(), j.heldBy)
			return nil
		})
	}
	_ = reading.Wait()
	p.images, err = images.Open(p.dir, images.Options{
		Registry: p.settings.Registry, MaxSize: int64(p.settings.ImageCacheSize),
		InUse: p.imagesInUse, Changed: p.host.Observer.NodeChanged,
	}, p.host.Log)
	return err
}

// readFolder reads what the job has left and, the first time, the Manifest of an earlier agent.
func (p *slurmProvider) readFolder(j *podJob) work {
	wantsManifest := j.facts.folder.readAt.IsZero() && j.contents.manifest == nil
	wantsOutput := !j.facts.queue.overAt.IsZero()
	return func() (func(), error) {
		var (
			began       time.Time
			manifest    *spool.Manifest
			report      *spool.Report
			claimant    string
			outputState batch.State
		)
		err := p.inFolder(func() error {
			began = time.Now()
			var manifestErr, reportErr, claimErr error
			if wantsManifest {
				manifest, manifestErr = j.dir.ReadManifest()
			}
			claimant, claimErr = j.dir.Claimant()
			report, reportErr = j.dir.ReadReport()
			if wantsOutput {
				outputState, _ = batch.StateFromOutput(j.dir.Output())
			}
			if wantsManifest && errors.Is(manifestErr, spool.ErrDamaged) {
				p.host.Log.Warn("a job's manifest is damaged, and will be made anew", "uid", j.uid, "error", manifestErr)
			}
			return errors.Join(unlessAbsent(manifestErr), claimErr, unlessAbsent(reportErr))
		})
		return func() {
			f, now := &j.facts, time.Now()
			if manifest != nil && j.contents.manifest == nil {
				j.contents.adopt(manifest)
				f.adopted = true
				f.folder.written = manifest.Revision
				f.folder.retired = isRetired(manifest)
			}
			f.noteClaimant(claimant, now)
			if report != nil {
				f.noteReport(report, now)
			}
			if err == nil {
				f.folder.readAt = began
				f.folder.outputState = outputState
			}
		}, err
	}
}

// unlessAbsent drops the errors of a file that is missing or damaged, which another read would not mend.
func unlessAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, spool.ErrDamaged) {
		return nil
	}
	return err
}

// claim learns which job runs a pod that is being stopped. If none does yet, none ever will.
func (p *slurmProvider) claim(j *podJob) work {
	return func() (func(), error) {
		var holder string
		err := p.inFolder(func() (err error) {
			holder, err = j.dir.Claim(noJob)
			return err
		})
		return func() { j.facts.noteClaimant(holder, time.Now()) }, err
	}
}

func (p *slurmProvider) writeManifest(j *podJob) work {
	manifest := j.contents.manifest
	return func() (func(), error) {
		if err := p.inFolder(func() error { return j.dir.WriteManifest(manifest) }); err != nil {
			return nil, err
		}
		return func() {
			j.facts.folder.written = manifest.Revision
			j.facts.folder.retired = false
		}, nil
	}
}

// retireManifest replaces the Manifest of a pod that has ended by one with no Secrets, from which nothing
// can run. The key stays, as the job may still be delivering its last Report.
func (p *slurmProvider) retireManifest(j *podJob) work {
	last := j.contents.manifest
	retired := &spool.Manifest{Revision: nextRevision(last), Key: last.Key, Site: last.Site, Pod: last.Pod, Binary: last.Binary, StopBy: time.Now()}
	return func() (func(), error) {
		if err := p.inFolder(func() error { return j.dir.WriteManifest(retired) }); err != nil {
			return nil, err
		}
		return func() {
			j.contents = contents{manifest: retired, imageFiles: j.contents.imageFiles}
			j.facts.folder.written = retired.Revision
			j.facts.folder.retired = true
		}, nil
	}
}

func isRetired(manifest *spool.Manifest) bool { return len(manifest.Containers) == 0 }

// removeFolder runs once at Remove, and again when the job has left Slurm, since a job writes until then.
func (p *slurmProvider) removeFolder(j *podJob) work {
	last := j.facts.cleared(p.timing)
	return func() (func(), error) {
		if err := p.inFolder(j.dir.Remove); err != nil {
			return nil, err
		}
		return func() {
			j.facts.folder.deleted = true
			if last {
				delete(p.jobs, j.uid)
			}
		}, nil
	}
}

// needsFiles reports whether the pod's job may still use its images and its copy of this program.
func (j *podJob) needsFiles(t timing) bool {
	return !j.facts.state().is(stateFinished, stateRemoving) || !j.facts.cleared(t)
}

func (p *slurmProvider) imagesInUse() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	files := map[string]bool{}
	for _, j := range p.jobs {
		if j.needsFiles(p.timing) {
			for _, file := range j.contents.imageFiles {
				files[file] = true
			}
		}
	}
	return slices.Collect(maps.Keys(files))
}

func (p *slurmProvider) installBinary() (string, error) {
	p.binaryMu.Lock()
	defer p.binaryMu.Unlock()
	return p.dir.InstallBinary()
}

// keepHouse does the upkeep of the Node's folder until ctx ends.
func (p *slurmProvider) keepHouse(ctx context.Context) {
	for {
		p.verifyAllImages()
		pause := housekeepingPeriod
		if err := errors.Join(p.publishAddresses(), p.findFolders(), p.pruneBinaries()); err != nil && ctx.Err() == nil {
			p.host.Log.Warn("cannot keep the shared folder in order; retrying", "path", p.dir, "error", err)
			pause = maxRetryDelay
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (p *slurmProvider) verifyAllImages() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.jobs {
		j.contents.verifyDue = true
		p.step(j)
	}
}

// findFolders has List show the folders that an agent which lost the lead has made since Open.
func (p *slurmProvider) findFolders() error {
	p.mu.Lock()
	// A pod that is removed during the listing must not come back.
	known := maps.Clone(p.jobs)
	p.mu.Unlock()
	uids, err := p.dir.Jobs()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, uid := range uids {
		if known[uid] == nil && p.jobs[uid] == nil {
			j := p.track(uid)
			j.facts.adopted = true
			p.step(j)
		}
	}
	return err
}

// pruneBinaries installs this program ahead of the first pod, and removes the copies that no job needs.
func (p *slurmProvider) pruneBinaries() error {
	own, err := p.installBinary()
	if err != nil {
		return err
	}
	keep, known := p.binariesInUse()
	if !known {
		return nil
	}
	return p.dir.PruneBinaries(append(keep, own)...)
}

// binariesInUse does not know the answer while an earlier agent's job has no Manifest that tells.
func (p *slurmProvider) binariesInUse() (paths []string, known bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.jobs {
		switch manifest := j.contents.manifest; {
		case !j.needsFiles(p.timing):
		case manifest != nil && manifest.Binary != "":
			paths = append(paths, manifest.Binary)
		case j.facts.adopted:
			return nil, false
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths), true
}
