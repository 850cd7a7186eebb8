package spool

import (
	"bytes"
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
	if err := j.Node().makeFolders(j.name(), outputFolder); err != nil {
		return err
	}
	return writeJSON(j.Node(), filepath.Join(j.name(), manifestFile), manifestDocument{Version, manifest}, MaxManifestSize)
}

// ReadManifest returns a Manifest that has a Pod. The error is fs.ErrNotExist if there is none.
func (j JobDir) ReadManifest() (*Manifest, error) {
	document, err := readJSON[manifestDocument](j.Node(), filepath.Join(j.name(), manifestFile), MaxManifestSize)
	if err == nil && (document.Manifest == nil || document.Pod == nil) {
		return nil, fmt.Errorf("%s: %w", j.path(manifestFile), ErrDamaged)
	}
	return document.Manifest, err
}

// reportRoom is the least size of the Report's file, which spaces fill. A job that has used up
// the quota can then still say how its pod ended, as a file's own blocks can be written over.
const reportRoom = 32 << 10

// WriteReport replaces the job's Report. The error is fs.ErrNotExist once the folder is removed.
func (j JobDir) WriteReport(report *Report) error {
	data, err := encodeReport(*report)
	if err != nil {
		return err
	}
	return j.within(func(folder *os.Root) error {
		err := replace(folder, reportFile, privateFile, bytes.NewReader(data))
		isFull := errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
		if isFull && overwriteReport(folder, *report) == nil {
			return nil
		}
		return err
	})
}

func encodeReport(report Report) ([]byte, error) {
	data, err := encodeJSON(reportFile, reportDocument{Version, &report}, MaxReportSize)
	return padded(data, reportRoom), err
}

func padded(data []byte, size int) []byte {
	return append(data, bytes.Repeat([]byte(" "), max(size-len(data), 0))...)
}

// overwriteReport takes no new space. Meanwhile, a reader may find the file damaged.
func overwriteReport(folder *os.Root, report Report) error {
	report.Events = nil
	data, err := encodeReport(report)
	if err != nil {
		return err
	}
	file, err := folder.OpenFile(reportFile, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Size() < int64(len(data)) {
		return syscall.ENOSPC
	}
	if _, err := file.Write(padded(data, int(info.Size()))); err != nil {
		return err
	}
	return file.Sync()
}

// ReadReport returns the job's latest Report. The error is fs.ErrNotExist if there is none.
func (j JobDir) ReadReport() (*Report, error) {
	document, err := readJSON[reportDocument](j.Node(), filepath.Join(j.name(), reportFile), MaxReportSize)
	if err == nil && document.Report == nil {
		return nil, fmt.Errorf("%s: %w", j.path(reportFile), ErrDamaged)
	}
	return document.Report, err
}

// Claim gives the pod to the first job that asks, for good, and returns that job's ID.
// A job that Slurm has requeued keeps its ID, so it must not ask again.
func (j JobDir) Claim(jobID string) (holder string, err error) {
	// A symbolic link is made with its text in one step. NFS may repeat the request and then
	// report that the link exists, so only the text says who won.
	linkErr := j.within(func(folder *os.Root) error { return folder.Symlink(jobID, claimFile) })
	if linkErr == nil {
		return jobID, nil
	}
	if holder, err = j.Claimant(); holder == "" {
		return "", cmp.Or(err, linkErr)
	}
	return holder, nil
}

// Claimant returns the ID of the job that claimed the pod. If none has, it returns "" and no error.
func (j JobDir) Claimant() (holder string, err error) {
	err = retryStale(func() error {
		return j.within(func(folder *os.Root) (err error) {
			revalidate(folder, ".")
			holder, err = folder.Readlink(claimFile)
			return err
		})
	})
	return holder, ignoreMissing(err)
}

// Remove deletes the folder and the job's output. What is gone already is no error.
func (j JobDir) Remove() error {
	if filepath.Base(filepath.Dir(string(j))) != jobsFolder {
		return fmt.Errorf("%s is not a job's folder", j)
	}
	return ignoreMissing(j.Node().within(".", j.removeFrom))
}

func (j JobDir) removeFrom(node *os.Root) error {
	// The Manifest goes before the claim, so that no job can run the pod a second time.
	for _, name := range []string{filepath.Join(j.name(), manifestFile), j.outputName()} {
		if err := ignoreMissing(node.Remove(name)); err != nil {
			return err
		}
	}
	// NFS turns a removed file that is still open into .nfsXXXX, which keeps its folder
	// from being removed. In the trash, that holds up nothing.
	trashed := filepath.Join(trashFolder, string(j.UID()))
	if node.Rename(j.name(), trashed) != nil {
		// A rename can fail for the very quota that the removal would free.
		if err := node.RemoveAll(j.name()); err != nil {
			return err
		}
	}
	if err := node.RemoveAll(trashed); err != nil && !stillOpen(err) {
		return err
	}
	emptyTrash(node)
	return nil
}

func stillOpen(err error) bool {
	return errors.Is(err, syscall.EBUSY) || errors.Is(err, syscall.ENOTEMPTY)
}
