// Package spool is the shared folder, through which the agent and its jobs hand over what
// must outlive either of them.
//
// A job outlives upgrades of the agent, so the layout and the JSON names never change. The
// folder may be NFS or Lustre: each file has one writer and is replaced whole, nothing is
// locked or watched, and a reader must expect to see a change late.
//
// A colleague may be able to rename a folder on the way to the Node's, as in a project's space. So
// each use opens the Node's folder, checks that what it has opened is private to the user, and goes
// on from that descriptor. The paths in this package are for Slurm and for messages.
//
// A Node's folder holds:
//
//	agent.json                where the agent listens
//	bin/                      copies of this program, one for each content
//	images/                   the image cache
//	jobs/<uid>/manifest.json  written by the agent
//	jobs/<uid>/report.json    written by the job
//	jobs/<uid>/claim          a symbolic link whose text is the ID of the job that runs the pod
//	jobs/<uid>/logs/          written by the job
//	output/<uid>.out          written by Slurm
//	trash/                    removed folders that NFS still keeps an open file in
package spool

import (
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"
)

// Version is in every file of JSON, and in the link's greeting. It grows when a later program
// must be able to tell what its peer understands. Readers accept any, and skip unknown fields.
const Version = 1

const (
	binFolder    = "bin"
	imagesFolder = "images"
	jobsFolder   = "jobs"
	outputFolder = "output"
	trashFolder  = "trash"

	agentFile    = "agent.json"
	manifestFile = "manifest.json"
	reportFile   = "report.json"
	claimFile    = "claim"
	outputSuffix = ".out"
)

// Dir is the absolute path of one Node's part of the shared folder.
type Dir string

func (d Dir) path(name string) string { return filepath.Join(string(d), name) }

// Images is the folder of the image cache.
func (d Dir) Images() string { return d.path(imagesFolder) }

// InImages calls do with the folder of the image cache, which it makes if need be.
func (d Dir) InImages(do func(*os.Root) error) error {
	if err := d.makeFolders(imagesFolder); err != nil {
		return err
	}
	return d.within(imagesFolder, do)
}

// Job is the folder of a pod's job.
func (d Dir) Job(uid types.UID) JobDir { return JobDir(filepath.Join(d.path(jobsFolder), string(uid))) }

// JobDir is the absolute path of one job's folder. It is also the job's working directory,
// by which Slurm's queue tells this Node's jobs from the user's others.
type JobDir string

func (j JobDir) path(name string) string { return filepath.Join(string(j), name) }

// name is the folder's path below the Node's.
func (j JobDir) name() string { return filepath.Join(jobsFolder, string(j.UID())) }

func (j JobDir) within(do func(*os.Root) error) error { return j.Node().within(j.name(), do) }

// UID is that of the job's pod.
func (j JobDir) UID() types.UID { return types.UID(filepath.Base(string(j))) }

// Node is the folder that this one is part of.
func (j JobDir) Node() Dir { return Dir(filepath.Dir(filepath.Dir(string(j)))) }

// Logs is the folder of the containers' logs, laid out as the supervisor does.
func (j JobDir) Logs() string { return j.path("logs") }

// Output is the file for the job's own output. It is outside the job's folder, because Slurm
// fails a job whose output it cannot open, and a job may start after its pod was removed.
func (j JobDir) Output() string { return j.Node().path(j.outputName()) }

func (j JobDir) outputName() string { return filepath.Join(outputFolder, string(j.UID())+outputSuffix) }
