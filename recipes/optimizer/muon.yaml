name: muon
