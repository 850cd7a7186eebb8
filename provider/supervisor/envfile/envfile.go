// Package envfile resolves env.valueFrom.fileKeyRef: a variable that a pod has written to a file in an
// emptyDir. The file is the pod's, so it may be anything, and no error quotes what it holds.
package envfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

const (
	// These two are the kubelet's.
	maxKeyLength = 128
	maxValueSize = 32 << 10

	// maxTotalSize bounds the files that one start of a container makes the agent read.
	maxTotalSize = 1 << 20
)

var errTooLarge = fmt.Errorf("a container's env files may have at most %d MiB in all", maxTotalSize>>20)

// Read returns a file of one of the pod's emptyDirs, by way of [ReadAll]. It must follow no link out of the
// volume, open no device, and wait for no FIFO.
type Read func(ctx context.Context, volume, path string) ([]byte, error)

// CheckRegular refuses all but a plain file.
func CheckRegular(info fs.FileInfo) error {
	if !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	return nil
}

// ReadAll stops once the file has proved too large.
func ReadAll(file *os.File) ([]byte, error) { return io.ReadAll(io.LimitReader(file, maxTotalSize+1)) }

// Files are those of one start of a container. Each is read once, so its variables are of one version.
type Files struct {
	pod    *v1.Pod
	read   Read
	parsed map[place]*content
	size   int
}

type place struct{ volume, path string }

// New reads nothing yet.
func New(pod *v1.Pod, read Read) *Files { return &Files{pod: pod, read: read} }

// Value is provider.EnvFacts.FileKey. It is not safe for concurrent use.
func (f *Files) Value(ctx context.Context, ref *v1.FileKeySelector) (value string, present bool, err error) {
	if podspec.Volume(f.pod, ref.VolumeName).EmptyDir == nil {
		return "", false, fmt.Errorf("cannot find the emptyDir volume %q referenced by FileKeyRef", ref.VolumeName)
	}
	if len(ref.Key) > maxKeyLength {
		return "", false, fmt.Errorf("environment variable key %q exceeds maximum length of %d characters", ref.Key, maxKeyLength)
	}
	optional := ptr.Deref(ref.Optional, false)
	file, err := f.load(ctx, place{ref.VolumeName, ref.Path})
	if err == nil {
		value, present, err = file.lookup(ref.Key)
	}
	switch {
	case optional && errors.Is(err, fs.ErrNotExist):
		return "", false, nil
	case err != nil:
		// The system's errors have paths of the host, and the text of the pod's links.
		if cause, ok := errors.AsType[syscall.Errno](err); ok {
			err = cause
		}
		return "", false, fmt.Errorf("couldn't parse env file %q of volume %q: %w", ref.Path, ref.VolumeName, err)
	case !present && !optional:
		return "", false, fmt.Errorf("environment variable key %q not found in file %q of volume %q", ref.Key, ref.Path, ref.VolumeName)
	case len(value) > maxValueSize:
		return "", false, fmt.Errorf("environment variable value for key %q exceeds maximum size of %dKB", ref.Key, maxValueSize>>10)
	}
	return value, present, nil
}

func (f *Files) load(ctx context.Context, at place) (*content, error) {
	if file := f.parsed[at]; file != nil {
		return file, nil
	}
	data, err := f.read(ctx, at.volume, at.path)
	if err != nil {
		return nil, err
	}
	if f.size += len(data); f.size > maxTotalSize {
		return nil, errTooLarge
	}
	if f.parsed == nil {
		f.parsed = map[place]*content{}
	}
	f.parsed[at] = parse(string(data))
	return f.parsed[at], nil
}
