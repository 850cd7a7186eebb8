package spool

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

type manifestDocument struct {
	Version int `json:"version"`
	*Manifest
}

type reportDocument struct {
	Version int `json:"version"`
	*Report
}

// WriteManifest replaces the job's Manifest. The first call makes the folder.
func (j JobDir) WriteManifest(manifest *Manifest) error {
	if err := makePrivate(string(j)); err != nil {
		return err
	}
	return writeJSON(j.path(manifestFile), manifestDocument{Version, manifest}, MaxManifestSize)
}

// ReadManifest returns a Manifest that has a Pod. The error is fs.ErrNotExist if there is none.
func (j JobDir) ReadManifest() (*Manifest, error) {
	document, err := readJSON[manifestDocument](j.path(manifestFile), MaxManifestSize)
	if err == nil && (document.Manifest == nil || document.Pod == nil) {
		return nil, fmt.Errorf("%s: %w", j.path(manifestFile), ErrDamaged)
	}
	return document.Manifest, err
}

// WriteReport replaces the job's Report. The error is fs.ErrNotExist once the folder is removed.
func (j JobDir) WriteReport(report *Report) error {
	return writeJSON(j.path(reportFile), reportDocument{Version, report}, MaxReportSize)
}

// ReadReport returns the job's latest Report. The error is fs.ErrNotExist if there is none.
func (j JobDir) ReadReport() (*Report, error) {
	document, err := readJSON[reportDocument](j.path(reportFile), MaxReportSize)
	if err == nil && document.Report == nil {
		return nil, fmt.Errorf("%s: %w", j.path(reportFile), ErrDamaged)
	}
	return document.Report, err
}

// Claim gives the pod to the first job that asks, for good, and returns that job's ID. A job
// that Slurm requeued has its old ID, so it must ask Claimant first whether it ran before.
func (j JobDir) Claim(jobID string) (holder string, err error) {
	// A symbolic link is made with its text in one step. NFS may repeat the request and then
	// report that the link exists, so only the text says who won.
	linkErr := os.Symlink(jobID, j.path(claimFile))
	if linkErr == nil {
		return jobID, nil
	}
	if holder, err = j.Claimant(); holder == "" {
		return "", cmp.Or(err, linkErr)
	}
	return holder, nil
}

// Claimant returns the ID of the job that claimed the pod. If none has, it returns "" and no error.
func (j JobDir) Claimant() (string, error) {
	holder, err := retryStale(func() (string, error) {
		Revalidate(string(j))
		return os.Readlink(j.path(claimFile))
	})
	return holder, ignoreMissing(err)
}

// Remove deletes the folder and the job's output. What is gone already is no error.
func (j JobDir) Remove() error {
	if filepath.Base(filepath.Dir(string(j))) != jobsFolder {
		return fmt.Errorf("%s is not a job's folder", j)
	}
	// The Manifest goes before the claim, so that no job can run the pod a second time.
	for _, path := range []string{j.path(manifestFile), j.Output()} {
		if err := ignoreMissing(os.Remove(path)); err != nil {
			return err
		}
	}
	// NFS turns a removed file that is still open into .nfsXXXX, which keeps its folder
	// from being removed. In the trash, that holds up nothing.
	trashed := filepath.Join(j.Node().path(trashFolder), string(j.UID()))
	if os.Rename(string(j), trashed) != nil {
		// A rename can fail for the very quota that the removal would free.
		if err := os.RemoveAll(string(j)); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(trashed); err != nil && !stillOpen(err) {
		return err
	}
	j.Node().emptyTrash()
	return nil
}

func stillOpen(err error) bool {
	return errors.Is(err, syscall.EBUSY) || errors.Is(err, syscall.ENOTEMPTY)
}
