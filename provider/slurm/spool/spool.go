// Package spool is the shared folder, through which the agent and its jobs hand over what
// must outlive either of them.
//
// A job outlives upgrades of the agent, so the layout and the JSON names never change. The
// folder may be NFS or Lustre: each file has one writer and is replaced whole, nothing is
// locked or watched, and a reader must expect to see a change late.
package spool

import (
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"
)

// Dir is the absolute path of one Node's part of the shared folder.
type Dir string

// Images is the folder of the image cache.
func (d Dir) Images() string { return filepath.Join(string(d), "images") }

// Job is the folder of a pod's job.
func (d Dir) Job(uid types.UID) JobDir { return JobDir(filepath.Join(string(d), "jobs", string(uid))) }

// JobDir is the absolute path of one job's folder. It is also the job's working directory,
// by which Slurm's queue tells this Node's jobs from the user's others.
type JobDir string

// UID is that of the job's pod.
func (j JobDir) UID() types.UID { return types.UID(filepath.Base(string(j))) }

// Node is the folder that this one is part of.
func (j JobDir) Node() Dir { return Dir(filepath.Dir(filepath.Dir(string(j)))) }

// Logs is the folder of the containers' logs, laid out as the supervisor does.
func (j JobDir) Logs() string { return filepath.Join(string(j), "logs") }
