package kube

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	csitranslation "k8s.io/csi-translation-lib"
	"k8s.io/csi-translation-lib/plugins"
	"k8s.io/klog/v2"
)

// MigratedPlugins lists the in-tree volume plugins that MigrateVolume knows, in the form of a CSINode's annotation.
const MigratedPlugins = plugins.AWSEBSInTreePluginName + "," + plugins.AzureDiskInTreePluginName + "," + plugins.AzureFileInTreePluginName + "," +
	plugins.CinderInTreePluginName + "," + plugins.GCEPDInTreePluginName + "," + plugins.PortworxVolumePluginName + "," + plugins.VSphereInTreePluginName

// MigrateVolume returns the CSI form of a volume whose in-tree plugin a CSI driver has replaced, and any other as it is.
func MigrateVolume(volume *v1.PersistentVolume) (*v1.PersistentVolume, error) {
	translator := csitranslation.New()
	if !translator.IsPVMigratable(volume) {
		return volume, nil
	}
	migrated, err := translator.TranslateInTreePVToCSI(klog.Logger{}, volume)
	if err != nil {
		return nil, fmt.Errorf("failed to translate in-tree PV %s to CSI: %w", volume.Name, err)
	}
	return migrated, nil
}
