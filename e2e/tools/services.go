package tools

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
)

const (
	coreDNSVersion    = "1.8.4"
	postgreSQLVersion = "18.6"
	traefikVersion    = "3.7.1"
)

// InstallCoreDNS returns the path of conda-forge's CoreDNS, or without micromamba of the one on PATH.
func InstallCoreDNS(ctx context.Context, progress io.Writer) (string, error) {
	return installPackage(ctx, progress, "coredns", coreDNSVersion, "coredns")
}

// InstallTraefik is InstallCoreDNS for Traefik.
func InstallTraefik(ctx context.Context, progress io.Writer) (string, error) {
	return installPackage(ctx, progress, "traefik", traefikVersion, "traefik")
}

// InstallPostgreSQL is InstallCoreDNS for PostgreSQL's server. Its other programs are in the same folder.
func InstallPostgreSQL(ctx context.Context, progress io.Writer) (string, error) {
	return installPackage(ctx, progress, "postgresql", postgreSQLVersion, "postgres")
}

func installPackage(ctx context.Context, progress io.Writer, name, version, program string) (string, error) {
	if !useConda() {
		path, err := exec.LookPath(program)
		if err != nil {
			return "", fmt.Errorf("without micromamba, %s must be on PATH: %w", program, err)
		}
		return path, nil
	}
	root, err := cacheDir()
	if err != nil {
		return "", err
	}
	dir, err := cache{dir: root, progress: progress}.ensure(ctx, name+"-"+version, func(ctx context.Context, dir string) error {
		fmt.Fprintf(progress, "Installing %s %s from conda-forge into %s.\n", name, version, root)
		return fetch(ctx, dir, "--relocate-prefix="+filepath.Join(root, name+"-"+version), name+"="+version)
	})
	return filepath.Join(dir, "bin", program), err
}
