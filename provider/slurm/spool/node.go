package spool

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// Open makes the Node's folder in sharedDir, private to the user. It refuses one that another user owns.
func Open(sharedDir, clusterID, nodeName string) (Dir, error) {
	sharedDir, err := filepath.Abs(sharedDir)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(sharedDir, privateFolder); err != nil {
		return "", err
	}
	// The name is short enough for any file system, and tells namesakes in two clusters apart.
	sum := sha256.Sum256([]byte(clusterID + "/" + nodeName))
	d := Dir(filepath.Join(sharedDir, fmt.Sprintf("%.63s-%x", nodeName, sum[:6])))
	if err := d.makePrivate(); err != nil {
		return "", err
	}
	if err := d.makeFolders(binFolder, imagesFolder, jobsFolder, outputFolder, trashFolder); err != nil {
		return "", err
	}
	return d, d.within(".", func(node *os.Root) error {
		emptyTrash(node)
		d.removeStrayOutput(node)
		return nil
	})
}

// Jobs lists the pods that have a folder. After a crash, one may lack its Manifest.
func (d Dir) Jobs() ([]types.UID, error) {
	var entries []fs.DirEntry
	err := retryStale(func() error {
		return d.within(".", func(node *os.Root) (err error) {
			entries, err = fs.ReadDir(node.FS(), jobsFolder)
			return ignoreMissing(err)
		})
	})
	if err != nil {
		return nil, err
	}
	var uids []types.UID
	for _, entry := range entries {
		if entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") {
			uids = append(uids, types.UID(entry.Name()))
		}
	}
	return uids, nil
}

type agentDocument struct {
	Version   int      `json:"version"`
	Addresses []string `json:"addresses"`
}

// WriteAgent tells the jobs where the agent listens. Each address is host:port.
func (d Dir) WriteAgent(addresses []string) error {
	return writeJSON(d, agentFile, agentDocument{Version, addresses}, maxSmallFile)
}

// ReadAgent returns what WriteAgent was last given, or fs.ErrNotExist.
func (d Dir) ReadAgent() ([]string, error) {
	document, err := readJSON[agentDocument](d, agentFile, maxSmallFile)
	return document.Addresses, err
}

// emptyTrash leaves what it cannot remove for the next time.
func emptyTrash(node *os.Root) {
	entries, _ := fs.ReadDir(node.FS(), trashFolder)
	for _, entry := range entries {
		_ = node.RemoveAll(filepath.Join(trashFolder, entry.Name()))
	}
}

// removeStrayOutput removes the output of jobs that started after their pods were removed.
func (d Dir) removeStrayOutput(node *os.Root) {
	entries, _ := fs.ReadDir(node.FS(), outputFolder)
	for _, entry := range entries {
		uid, isOutput := strings.CutSuffix(entry.Name(), outputSuffix)
		job := d.Job(types.UID(uid))
		if _, err := node.Lstat(job.name()); isOutput && errors.Is(err, fs.ErrNotExist) {
			_ = node.Remove(job.outputName())
		}
	}
}
