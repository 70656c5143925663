//! The names in an image, as its layers add, replace and hide them.
//!
//! Links are followed within the tree alone, and `..` stops at its root. A folder has one parent.

use std::collections::BTreeMap;

use super::erofs::Extent;

pub const ROOT: usize = 0;
const MAX_LINKS_FOLLOWED: usize = 40;
const IMPLIED_FOLDER: Attributes = Attributes {
    mode: 0o755,
    uid: 0,
    gid: 0,
    modified: 0,
};

/// What is wrong with an entry.
type Problem = &'static str;

#[derive(Clone, Copy)]
pub struct Attributes {
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: u64,
}

pub struct Node {
    pub attributes: Attributes,
    pub content: Content,
}

pub enum Content {
    Folder(Children),
    File(Extent),
    Symlink(Vec<u8>),
    Fifo,
}

pub type Children = BTreeMap<Vec<u8>, Child>;

#[derive(Clone, Copy)]
pub struct Child {
    pub node: usize,
    /// The last layer that named it. A whiteout hides only what lower layers made.
    layer: usize,
}

impl Content {
    pub fn folder() -> Self {
        Self::Folder(Children::new())
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }
}

pub struct Tree {
    /// Those that no name leads to any more stay here.
    nodes: Vec<Node>,
    layer: usize,
}

impl Tree {
    pub fn new() -> Self {
        let root = Node {
            attributes: IMPLIED_FOLDER,
            content: Content::folder(),
        };
        Self {
            nodes: vec![root],
            layer: 0,
        }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// A folder over a folder keeps what that holds. Anything else replaces what was there.
    pub fn put(
        &mut self,
        path: &[&[u8]],
        attributes: Attributes,
        content: Content,
    ) -> Result<(), Problem> {
        let node = match path.split_last() {
            // Every user must be able to enter the root, whatever an archive says of it.
            None if content.is_folder() => return Ok(()),
            None => return Err("would replace the image's root"),
            Some((name, folder)) => {
                let folder = self.make_folders(folder)?;
                match content.is_folder() {
                    true => self.ensure_folder(folder, name),
                    false => self.create(folder, name, content),
                }
            }
        };
        self.set_attributes(node, attributes);
        Ok(())
    }

    pub fn set_attributes(&mut self, node: usize, attributes: Attributes) {
        self.nodes[node].attributes = attributes;
    }

    pub fn link(&mut self, path: &[&[u8]], target: &[&[u8]]) -> Result<(), Problem> {
        let find = || {
            let (name, folder) = target.split_last()?;
            self.child(self.locate(folder)?, name)
        };
        let node = find().filter(|node| !self.nodes[*node].content.is_folder());
        let node = node.ok_or("is a hard link to no file")?;
        let (name, folder) = path.split_last().ok_or("would replace the image's root")?;
        let folder = self.make_folders(folder)?;
        self.attach(folder, name, node);
        Ok(())
    }

    /// Hides what lower layers put under one name in a folder, or else under all.
    pub fn hide(&mut self, folder: &[&[u8]], name: Option<&[u8]>) -> Result<(), Problem> {
        let (mut pending, layer) = (vec![(self.make_folders(folder)?, name)], self.layer);
        while let Some((folder, only)) = pending.pop() {
            let Content::Folder(children) = &mut self.nodes[folder].content else {
                continue;
            };
            match only.map(|name| (name, children.get(name).copied())) {
                Some((_, Some(child))) if child.layer == layer => pending.push((child.node, None)),
                Some((name, _)) => drop(children.remove(name)),
                None => {
                    children.retain(|_, child| child.layer == layer);
                    pending.extend(children.values().map(|child| (child.node, None)));
                }
            }
        }
        Ok(())
    }

    pub fn ensure_top_folder(&mut self, name: &[u8]) {
        self.ensure_folder(ROOT, name);
    }

    /// Follows every link, the last too.
    pub fn find(&self, path: &[u8]) -> Option<&Node> {
        Some(&self.nodes[self.locate(&Vec::from_iter(split(path)))?])
    }

    fn locate(&self, path: &[&[u8]]) -> Option<usize> {
        let mut names = self.without_links(path).ok()?.into_iter();
        names.try_fold(ROOT, |folder, name| self.child(folder, &name))
    }

    fn make_folders(&mut self, path: &[&[u8]]) -> Result<usize, Problem> {
        let names = self.without_links(path)?.into_iter();
        Ok(names.fold(ROOT, |folder, name| self.ensure_folder(folder, &name)))
    }

    /// The same place by a path with no link in it. Its end need not exist.
    fn without_links(&self, path: &[&[u8]]) -> Result<Vec<Vec<u8>>, Problem> {
        let mut ahead = Vec::from_iter(path.iter().rev().copied());
        let (mut behind, mut followed) = (Vec::<(&[u8], Option<usize>)>::new(), 0);
        while let Some(name) = ahead.pop() {
            if name == b".." {
                behind.pop();
                continue;
            }
            if name.len() > super::MAX_NAME_BYTES || name.contains(&0) {
                return Err("has a name that no file can have");
            }
            let folder = behind.last().map_or(Some(ROOT), |(_, node)| *node);
            let node = folder.and_then(|folder| self.child(folder, name));
            let Some(Content::Symlink(target)) = node.map(|node| &self.nodes[node].content) else {
                behind.push((name, node));
                continue;
            };
            followed += 1;
            if followed > MAX_LINKS_FOLLOWED {
                return Err("lies behind a loop of links");
            }
            if target.starts_with(b"/") {
                behind.clear();
            }
            ahead.extend(split(target).rev());
        }
        Ok(behind.into_iter().map(|(name, _)| name.to_vec()).collect())
    }

    fn child(&self, folder: usize, name: &[u8]) -> Option<usize> {
        match &self.nodes[folder].content {
            Content::Folder(children) => Some(children.get(name)?.node),
            _ => None,
        }
    }

    fn ensure_folder(&mut self, parent: usize, name: &[u8]) -> usize {
        match self.child(parent, name) {
            Some(node) if self.nodes[node].content.is_folder() => self.attach(parent, name, node),
            _ => self.create(parent, name, Content::folder()),
        }
    }

    pub fn create(&mut self, folder: usize, name: &[u8], content: Content) -> usize {
        self.nodes.push(Node {
            attributes: IMPLIED_FOLDER,
            content,
        });
        self.attach(folder, name, self.nodes.len() - 1)
    }

    pub fn attach(&mut self, folder: usize, name: &[u8], node: usize) -> usize {
        let layer = self.layer;
        if let Content::Folder(children) = &mut self.nodes[folder].content {
            children.insert(name.to_vec(), Child { node, layer });
        }
        node
    }
}

pub fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let names = path.split(|byte| *byte == b'/');
    names.filter(|name| !matches!(*name, b"" | b"."))
}
